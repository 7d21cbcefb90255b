"""A series carried with the type check, on real git objects and without a fork around it."""

import tempfile
from dataclasses import replace
from pathlib import Path

from scenarios import PATCH
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.series import Series
from vllm_fork.rebase import git_merge
from vllm_fork.rebase.carry import Carrier
from vllm_fork.rebase.verified_carry import VerifiedCarrier
from vllm_fork.rebase.verify.typecheck.series import TypeCheck
from vllm_fork.series.stack import Stack

GAP = "".join(f"# {number}\n" for number in range(8))


def edited(files, edits):
    """An edit is (name, old, new). With no `old` it writes the file; with neither, deletes it."""
    files = dict(files)
    for name, old, new in edits:
        assert old is None or files[name].count(old) == 1, (name, old)
        files[name] = new if old is None else files[name].replace(old, new)
    return {name: text for name, text in files.items() if text is not None}


def carry(bench, files, upstream, *patches, overlay=None):
    """Return the steps and the overlay's findings. A file is named by its module in `pkg`."""

    def tree(files):
        return bench.tree({f"pkg/{name}.py": text for name, text in files.items()})

    onto = tree(edited(files, upstream))
    commits = [git_merge.commit_on(bench.repository, tree(files), None)]
    for edits in patches:
        files = edited(files, edits)
        commits.append(git_merge.commit_on(bench.repository, tree(files), commits[-1]))
    listed = [replace(PATCH, name=f"{number}.patch") for number in range(len(patches))]
    old = Stack(bench.repository, Pin("pkg", commits[0]), Series("pkg", b"", listed), commits)
    with tempfile.TemporaryDirectory() as folder:
        types = TypeCheck(old, onto, old.pin, overlay or {}, False, Path(folder))
        carrier = Carrier(bench.index, bench.rerere, {}, True, True)
        return VerifiedCarrier(carrier, types, is_trial=True).carry()
