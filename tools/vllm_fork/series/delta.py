"""What a patch does, as the lines that it removes and adds, without context."""

from dataclasses import dataclass
from functools import cached_property

from vllm_fork import git
from vllm_fork.git import Entry, Repository
from vllm_fork.patchset import diff
from vllm_fork.patchset.diff import Dialect, Hunk
from vllm_fork.text import decode


@dataclass(frozen=True)
class FileDelta:
    """What a patch does to one file."""

    repository: Repository
    old_path: str
    path: str
    old: Entry | None
    new: Entry | None
    hunks: list[Hunk]

    @cached_property
    def before(self) -> bytes:
        return self.repository.content(self.old)

    @cached_property
    def after(self) -> bytes:
        return self.repository.content(self.new)

    @property
    def is_python(self) -> bool:
        return is_python(self.path, self.new)

    @cached_property
    def added_lines(self) -> list[int]:
        return [h.new_start + n for h in self.hunks for n in range(len(h.added))]


def is_python(path: str, entry: Entry | None) -> bool:
    return path.endswith((".py", ".pyi")) and entry is not None and entry.mode != git.SYMLINK


def between(repository: Repository, old: str, new: str) -> list[FileDelta]:
    """Return what differs between two trees, file by file, with renames followed."""
    output = repository.run("diff-tree", "-z", "--raw", "-p", "-U0", "--full-index", "-M", old, new)
    listing, _, text = output.partition(b"\0\0")
    by_blobs = {file.blobs: file.hunks for file in diff.parse(text, Dialect.GIT_OUTPUT)}
    files, fields = [], iter(decode(listing).split("\0") if listing else [])
    for facts in fields:
        old_mode, new_mode, old_id, new_id, kind = facts.removeprefix(":").split()
        old_path = next(fields)
        path = next(fields) if kind.startswith("R") else old_path
        before = None if kind == "A" else Entry(old_mode, old_id)
        after = None if kind == "D" else Entry(new_mode, new_id)
        found_hunks = by_blobs.get((old_id, new_id), [])
        files.append(FileDelta(repository, old_path, path, before, after, found_hunks))
    return files


def renamed(repository: Repository, old: str, new: str, paths: set[str]) -> set[str]:
    """Return the new names of those files that git takes to be renamed between two trees."""
    if all(
        repository.find(f"{new}:{path}") or not repository.find(f"{old}:{path}") for path in paths
    ):
        return set()
    options = "-r", "-z", "-M", "--name-status", "--diff-filter=R"
    fields = repository.text("diff-tree", *options, old, new).split("\0")
    return {now for was, now in zip(fields[1::3], fields[2::3], strict=True) if was in paths}


def hunks(git_output: bytes) -> list[Hunk]:
    """Return the hunks of every file in a diff that git has printed."""
    return [hunk for file in diff.parse(git_output, Dialect.GIT_OUTPUT) for hunk in file.hunks]


def of_blobs(repository: Repository, old: Entry, new: Entry) -> list[Hunk]:
    """Return the hunks, without context, that turn one blob into another."""
    return hunks(repository.run("diff", "--no-ext-diff", "-U0", old.id, new.id))
