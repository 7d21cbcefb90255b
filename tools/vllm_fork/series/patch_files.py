"""Write commits as patch files, touching only the files that must change."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset import patch, series
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Description, Patch
from vllm_fork.patchset.series import Series
from vllm_fork.process import CommandFailed
from vllm_fork.series import stack

FileUpdates = dict[str, bytes | None]
"""New contents by path within `patchset/`. None deletes the file."""


@dataclass(frozen=True)
class Commit:
    parent_tree: str
    tree: str
    description: Description


def changes(
    repository: Repository, current: Series, commits: dict[str, Commit], exact: Collection[str] = ()
) -> FileUpdates:
    """Return the file updates that make `current` the series of these commits, by file name.

    The patches that are named in `exact` are known to yield their commits.
    """
    series.check_length(f"patchset/{current.name}", len(commits))
    existing = {stored.name: stored for stored in current.patches}
    files: FileUpdates = {}
    with stack.scratch_index(repository) as index:
        for name, commit in commits.items():
            if name not in exact and not (
                name in existing and _stands_for(existing[name], commit, index)
            ):
                new = render(repository, commit)
                series.check_size(name, len(new.raw))
                if not _stands_for(new, commit, index):
                    raise ForkError(
                        f'"{commit.description.subject}" would not survive as a patch file.',
                        "Simplify its subject or author, and try again.",
                    )
                files[name] = new.raw
    files |= {name: None for name in existing if name not in commits}
    if (listing := current.relisted(list(commits))) != current.listing:
        files[series.LISTING] = listing
    return {f"{current.name}/{name}": content for name, content in files.items()}


def difference(old: Series, new: Series) -> FileUpdates:
    """Return the file updates that make one series the other."""
    before, after = old.files, new.files
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return {f"{new.name}/{name}": after.get(name) for name in changed}


def describe(fork: Fork, pending: FileUpdates) -> list[str]:
    """Return a line for each file. Call it before the changes are made."""

    def verb(path: str) -> str:
        if pending[path] is None:
            return "removed"
        return "changed" if (fork.patchset / path).exists() else "added"

    return [f"{verb(path)} patchset/{path}" for path in pending]


def diff(repository: Repository, old: str, new: str) -> bytes:
    """Return the complete diff between two trees, as a patch file holds it."""
    return repository.run("diff-tree", "-p", "--binary", "--full-index", "--find-renames", old, new)


def render(repository: Repository, commit: Commit) -> Patch:
    """Return a commit as a patch."""
    raw = patch.render(commit.description, diff(repository, commit.parent_tree, commit.tree))
    return patch.parse(f'"{commit.description.subject}"', raw)


def claim_name(subject: str, taken: set[str]) -> str:
    """Return a free file name for a subject, and add it to `taken`."""
    letters = unicodedata.normalize("NFKD", subject).encode("ascii", "ignore").decode().lower()
    slug = "-".join(re.findall("[a-z0-9]+", letters))
    stem = (slug if len(slug) <= 60 else slug[:61].rsplit("-", 1)[0]) or "change"
    name, number = f"{stem}.patch", 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}.patch"
    taken.add(name)
    return name


def _stands_for(candidate: Patch, commit: Commit, index: stack.Index) -> bool:
    """Whether a patch yields exactly this commit, however stale its line numbers and blob ids."""
    if candidate.description != commit.description:
        return False
    try:
        return index.apply(commit.parent_tree, candidate.diff) == commit.tree
    except CommandFailed:
        return False
