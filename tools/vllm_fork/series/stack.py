"""Apply patches to git objects, without a checkout."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_fork.errors import ForkError
from vllm_fork.git import Change, Entry, Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.patch import Description, Patch
from vllm_fork.patchset.series import Series
from vllm_fork.process import CommandFailed
from vllm_fork.text import encode

_APPLY = ("apply", "--cached", "--whitespace=nowarn")
_applied: dict[tuple[Path, str, str], list[str]] = {}
"""The commits of each series that this command has applied, so that none is applied twice."""


class DoesNotApply(ForkError):
    pass


class Index:
    """A scratch index, in which diffs are applied to trees."""

    def __init__(self, repository: Repository, path: Path) -> None:
        self.repository = repository
        self._env = {"GIT_INDEX_FILE": str(path)}
        self._tree: str | None = None

    def apply(self, tree: str, diff: bytes, reverse: bool = False) -> str:
        """Return the tree that `diff` makes of `tree`. All of its context must match."""
        command = list(_APPLY)
        if reverse:
            command.append("--reverse")
        return self._change(tree, diff, *command)

    def apply_in_turn(self, tree: str, diffs: list[bytes]) -> str:
        """Return the tree that these diffs make of `tree`, with one process for all of them."""
        with tempfile.TemporaryDirectory(prefix="vllm-fork-") as folder:
            files = [Path(folder, str(number)) for number in range(len(diffs))]
            for file, diff in zip(files, diffs, strict=True):
                file.write_bytes(diff)
            return self._change(tree, b"", *_APPLY, *map(str, files))

    def put(self, tree: str, files: Mapping[str, Entry | None]) -> str:
        """Return the tree with these files written, or removed where the entry is None."""
        if not files:
            return tree
        return self._change(tree, index_info(files), "update-index", "-z", "--index-info")

    def check_out(self, tree: str, folder: Path) -> None:
        """Write a tree's files into an empty folder."""
        folder.mkdir(parents=True, exist_ok=True)
        checkout = Repository(self.repository.git_dir, folder)
        checkout.run("read-tree", "--reset", "-u", tree, env=self._env)
        self._tree = None

    def _change(self, tree: str, stdin: bytes, *command: str) -> str:
        if tree != self._tree:
            self.repository.run("read-tree", tree, env=self._env)
        self._tree = None
        self.repository.run(*command, stdin=stdin, env=self._env)
        self._tree = self.repository.text("write-tree", "--missing-ok", env=self._env)
        return self._tree


def index_info(files: Mapping[str, Entry | None], stage: int = 0) -> bytes:
    """Return the input of `git update-index -z --index-info`."""
    entries = ((path, entry or Entry("0", "0" * 40)) for path, entry in files.items())
    return encode("".join(f"{e.mode} {e.id} {stage}\t{path}\0" for path, e in entries))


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
    commits: list[str]
    """The commit that the series starts from, and then one for each patch. See also `squash`."""

    @property
    def tip(self) -> str:
        return self.commits[-1]

    @cached_property
    def changes(self) -> list[Change]:
        return self.repository.changes(self.pin.commit, self.tip)

    def read(self, path: str) -> tuple[bytes | None, bytes | None]:
        """Return a file before and after the series."""
        return self.repository.read(self.pin.commit, path), self.repository.read(self.tip, path)

    def blame(self, path: str) -> str:
        """Return the names of the patches that touch a path."""
        return ", ".join(patch.name for patch in self.series.patches if path in patch.paths)


def apply(repository: Repository, pin: Pin, series: Series, start: str | None = None) -> Stack:
    """Apply a series to its pin, or to the commit `start`, as one commit for each patch."""
    key = repository.git_dir, start or pin.commit, series.fingerprint
    if key not in _applied:
        _applied[key] = _commit_each(repository, pin, series, start or pin.commit)
    return Stack(repository, pin, series, list(_applied[key]))


def _commit_each(repository: Repository, pin: Pin, series: Series, tree: str) -> list[str]:
    commits = [tree]
    with scratch_index(repository) as index:
        for position, patch in enumerate(series.patches):
            try:
                tree = index.apply(tree, patch.diff)
            except CommandFailed as failure:
                base = f"{pin} with the patches before it" if position else str(pin)
                raise DoesNotApply(
                    f"patchset/{pin.name}/{patch.name} does not apply to {base}: "
                    f"{mismatches(patch, failure)}.",
                    "Restore the patch and the pin that it was written for, or correct it by hand.",
                ) from None
            commits.append(commit(repository, tree, commits[-1], patch.description))
    return commits


def squash(repository: Repository, pin: Pin, series: Series) -> Stack:
    """Apply a series several times as fast as `apply`. Its tip is a tree, with no commits below."""
    if series.patches:
        with scratch_index(repository) as index, suppress(CommandFailed):
            tree = index.apply_in_turn(pin.commit, [patch.diff for patch in series.patches])
            return Stack(repository, pin, series, [pin.commit, tree])
    return apply(repository, pin, series)  # This names the patch that does not apply.


def commit(repository: Repository, tree: str, parent: str | None, description: Description) -> str:
    """Write a commit and return its id.

    The author is the committer too, so that a series always gives the same ids.
    """
    person = f"{description.author} <{description.email}> {description.date}"
    parents = f"parent {parent}\n" if parent else ""
    content = f"tree {tree}\n{parents}author {person}\ncommitter {person}\n\n"
    return repository.store(encode(content + description.message), "commit")


def mismatches(patch: Patch, failure: CommandFailed) -> str:
    """Return in words which files and hunks made `git apply` fail."""
    failed = set(re.findall(r"(?m)^error: patch failed: (.*):(\d+)$", failure.output))
    reasons = [
        f"hunk {number} of {file.paths[0]} ({hunk.header}) does not match the file"
        for file in patch.files
        for number, hunk in enumerate(file.hunks, 1)
        if (file.paths[0], str(hunk.old_start)) in failed
    ]
    for complaint in re.findall(r"(?m)^error: (?!patch failed)(.*)$", failure.output):
        if not (reasons and complaint.endswith("patch does not apply")):
            reasons.append(complaint.replace(" in index", " in the source"))
    if not reasons:  # Not the patch's fault: a full disk, say.
        raise failure
    return "; ".join(reasons)
