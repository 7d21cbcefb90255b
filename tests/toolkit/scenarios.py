"""Four versions of a file in one text.

Each line starts with the versions that have it, and a bar: `b` the base, `u` upstream, `o` ours and
`r` the right result. `*` is all four. `U` is upstream and the result, and `O` ours and the result.
"""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from vllm_fork.checks import runner
from vllm_fork.git import Entry, Repository
from vllm_fork.merge import three_way
from vllm_fork.patchset import patch
from vllm_fork.patchset.config import Pin
from vllm_fork.rebase.originals import Original
from vllm_fork.rebase.overlay import Overlay
from vllm_fork.rebase.picking import CherryPicker
from vllm_fork.rebase.replay import Replay
from vllm_fork.rebase.resolutions import Resolutions
from vllm_fork.rebase.transaction import Options, Origin, Step
from vllm_fork.series import stack

SHORTHAND = {"*": "buor", "U": "ur", "O": "or"}
EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
PATCH = patch.parse("change.patch", b"--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b\n")


def versions(text):
    """The files of each version. A line `== path` starts another file."""
    found, path = {letter: {} for letter in "buor"}, "pkg/module.py"
    for line in text.strip().split("\n"):
        if line.strip().startswith("== "):
            path = line.split()[1]
            continue
        owners, _, content = line.partition("|")
        for letter in "".join(SHORTHAND.get(each, each) for each in owners.strip()):
            found[letter][path] = found[letter].get(path, "") + content + "\n"
    return [found[letter] for letter in "buor"]


class Bench:
    """The rebase of one patch, on real git objects, without a fork around it."""

    def __init__(self, index, folder):
        self.index, self.repository = index, index.repository
        self.resolutions = Resolutions(index, folder / "committed", folder / "local")

    def tree(self, files):
        encoded = {p: t.encode() if isinstance(t, str) else t for p, t in files.items()}
        entries = {p: Entry("100644", self.repository.store(t)) for p, t in encoded.items()}
        return self.index.put(EMPTY_TREE, entries)

    def files(self, tree):
        entries = self.repository.entries(tree).items()
        return {path: self.repository.content(entry).decode() for path, entry in entries}

    def pin(self, files):
        return Pin("pkg", three_way.commit_on(self.repository, self.tree(files), None))

    def replay(self, base, upstream, patched, overlay=None, auto=True):
        """Return the picks and the overlay's result. `patched` has the files after each patch."""
        source, target, originals = self.pin(base), self.pin(upstream), []
        commit = source.commit
        for number, files in enumerate(patched):
            parent, commit = commit, three_way.commit_on(self.repository, self.tree(files), commit)
            step = Step(f"{number}.patch", Origin.SERIES)
            originals.append(Original(self.repository, step, PATCH, source, parent, commit))
        picker = CherryPicker(self.index, self.resolutions, Options(auto), target)
        trees = (self.repository.tree_of(tip) for tip in (target.commit, commit))
        with tempfile.TemporaryDirectory() as scratch:
            stored = Overlay.store(self.repository, overlay or {})
            return Replay(picker, originals, *trees, stored, Path(scratch)).run()

    def carry(self, base, upstream, ours, auto=True):
        """One patch with every check but the type check, which has its own tests."""
        quick = [check for check in runner.CHECKS if check is not runner.types.check]
        with mock.patch.object(runner, "CHECKS", quick):
            (pick,), _ = self.replay(base, upstream, [ours], auto=auto)
        return pick


@contextmanager
def bench():
    with tempfile.TemporaryDirectory() as folder:
        Repository(Path(folder, "git")).create()
        with (
            Repository(Path(folder, "git")).open_reader() as repository,
            stack.scratch_index(repository) as index,
        ):
            yield Bench(index, Path(folder, "resolutions"))
