"""Four versions of a file in one text.

Each line starts with the versions that have it, and a bar: `b` the base, `u` upstream, `o` ours and
`r` the right result. `*` is all four. `U` is upstream and the result, and `O` ours and the result.
"""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from vllm_fork.git import Entry, Repository
from vllm_fork.patchset import patch
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.series import Series
from vllm_fork.rebase import git_merge
from vllm_fork.rebase.carry import Carrier
from vllm_fork.rebase.rerere import RecordedResolutions
from vllm_fork.series import stack
from vllm_fork.series.stack import Stack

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
        self.rerere = RecordedResolutions(folder, index)

    def tree(self, files):
        encoded = {p: t.encode() if isinstance(t, str) else t for p, t in files.items()}
        entries = {p: Entry("100644", self.repository.store(t)) for p, t in encoded.items()}
        return self.index.put(EMPTY_TREE, entries)

    def files(self, tree):
        entries = self.repository.entries(tree).items()
        return {path: self.repository.content(entry).decode() for path, entry in entries}

    def carry(self, base, upstream, ours, auto=True):
        first = git_merge.commit_on(self.repository, self.tree(base), None)
        commits = [first, git_merge.commit_on(self.repository, self.tree(ours), first)]
        old = Stack(self.repository, Pin("pkg", first), Series("pkg", b"", [PATCH]), commits)
        (step,) = Carrier(self.index, self.rerere, {}, auto, True).carry(old, self.tree(upstream))
        return step


@contextmanager
def bench():
    with tempfile.TemporaryDirectory() as folder:
        Repository(Path(folder, "git")).create()
        with (
            Repository(Path(folder, "git")).open_reader() as repository,
            stack.scratch_index(repository) as index,
        ):
            yield Bench(index, Path(folder, "rerere"))
