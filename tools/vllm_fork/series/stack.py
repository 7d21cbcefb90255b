"""Apply patches to git objects, without a checkout."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import git
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.patch import Description, Patch
from vllm_fork.patchset.series import Series
from vllm_fork.process import CommandFailed


class Index:
    """A scratch index, in which diffs are applied to trees."""

    def __init__(self, repository: Repository, path: Path) -> None:
        self._repository = repository
        self._env = {"GIT_INDEX_FILE": str(path)}
        self._tree: str | None = None

    def apply(self, tree: str, diff: bytes) -> str:
        """The tree that `diff` makes of `tree`. All of its context must match."""
        if tree != self._tree:
            self._repository.run("read-tree", tree, env=self._env)
        self._tree = None
        self._repository.run("apply", "--cached", "--whitespace=nowarn", stdin=diff, env=self._env)
        self._tree = self._repository.text("write-tree", env=self._env)
        return self._tree


@contextmanager
def scratch_index(repository: Repository) -> Iterator[Index]:
    with tempfile.TemporaryDirectory(prefix="vllm-fork-") as folder:
        yield Index(repository, Path(folder, "index"))


@dataclass(frozen=True)
class Stack:
    """A series as commits on its pin."""

    repository: Repository
    pin: Pin
    series: Series
    tip: str

    def read(self, path: str) -> tuple[bytes | None, bytes | None]:
        """A file before and after the series."""
        return self.repository.read(self.pin.commit, path), self.repository.read(self.tip, path)

    def blame(self, path: str) -> str:
        return ", ".join(patch.name for patch in self.series.patches if path in patch.paths)


def apply(repository: Repository, pin: Pin, series: Series) -> Stack:
    tip = tree = pin.commit
    with scratch_index(repository) as index:
        for position, patch in enumerate(series.patches):
            try:
                tree = index.apply(tree, patch.diff)
            except CommandFailed as failure:
                raise _does_not_apply(pin, patch, position, failure) from None
            tip = _commit(repository, tree, tip, patch.description)
    return Stack(repository, pin, series, tip)


def _commit(repository: Repository, tree: str, parent: str, description: Description) -> str:
    """The author is the committer too, so that a series always gives the same ids."""
    person = f"{description.author} <{description.email}> {description.date}"
    content = f"tree {tree}\nparent {parent}\nauthor {person}\ncommitter {person}\n\n"
    return repository.text(
        "hash-object",
        "-t",
        "commit",
        "-w",
        "--stdin",
        stdin=git.encode(content + description.message),
    )


def _does_not_apply(pin: Pin, patch: Patch, position: int, failure: CommandFailed) -> ForkError:
    failed = set(re.findall(r"(?m)^error: patch failed: (.*):(\d+)$", failure.output))
    reasons = [
        f"hunk {number} of {file.paths[0]} ({hunk.header}) does not match the file"
        for file in patch.files
        for number, hunk in enumerate(file.hunks, 1)
        if (file.paths[0], str(hunk.start)) in failed
    ]
    for complaint in re.findall(r"(?m)^error: (?!patch failed)(.*)$", failure.output):
        if not (reasons and complaint.endswith("patch does not apply")):
            reasons.append(complaint.replace(" in index", " in the source"))
    if not reasons:  # Not the patch's fault: a full disk, say.
        return failure
    base = f"{pin} with the patches before it" if position else str(pin)
    return ForkError(
        f"patchset/{pin.name}/{patch.name} does not apply to {base}: {'; '.join(reasons)}.",
        "Restore the patch and the pin that it was written for, or correct it by hand.",
    )
