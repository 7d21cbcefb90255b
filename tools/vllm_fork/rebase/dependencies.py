"""Which patches depend on which.

A patch depends on the lines of another if, on its old base, it does not do the same without them.
It depends on the names of another if a check misses one of them. Upstream has no part in either.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from vllm_fork.checks.finding import Finding
from vllm_fork.git import Entry
from vllm_fork.merge import three_way
from vllm_fork.merge.cherry_pick import cherry_pick
from vllm_fork.pysource import modules
from vllm_fork.rebase import interdiff
from vllm_fork.rebase.originals import Original
from vllm_fork.series import delta
from vllm_fork.series.delta import FileDelta
from vllm_fork.series.stack import Index
from vllm_fork.text import decode

_DEFINITION = re.compile(r"\b(?:def|class) +(\w+)")
_ASSIGNMENT = re.compile(r"(?m)^\s*(?:self\.)?(\w+) *[:=](?!=)")


@dataclass(frozen=True)
class Refit:
    """A patch on its old base, less the changes that are absent."""

    base: str
    commit: str
    is_plain: bool
    """Whether git managed that alone."""
    has_conflicts: bool
    needs: list[str]
    """The absent patches without which it conflicts, or does something else."""
    paths: set[str]
    """The files that it shares with absent patches."""


@dataclass(frozen=True)
class Absences:
    """The changes that the new stack lacks: of patches left out, and of files in conflict."""

    entries: Mapping[str, Entry | None] = field(default_factory=dict)
    """What the old stack's files would be without them."""
    owners: Mapping[str, tuple[Original, ...]] = field(default_factory=dict)
    """Whose they are, by file."""

    def refit(self, index: Index, original: Original, *, auto: bool) -> Refit | None:
        """Take them out from under a patch. Return None if it touches none of their files."""
        shared = _paths(original.files) & self.entries.keys() if self.entries else None
        if not shared:
            return None
        repository, tree = index.repository, index.put(original.base, self.entries)
        merged = cherry_pick(index, original.base, tree, original.commit, auto=auto)
        base = three_way.commit_on(repository, tree, None)
        commit = three_way.commit_on(repository, merged.tree, base)
        effect = interdiff.compare(original.files, delta.between(repository, base, commit))
        needs = []
        if merged.conflicts or not effect.is_same:
            needs = self._owners_near(original, shared)
        return Refit(base, commit, not merged.unmerged, bool(merged.conflicts), needs, shared)

    def after(self, original: Original, refit: Refit | None, absent: Collection[str]) -> "Absences":
        """Return them as they are after a patch, whose changes to the paths `absent` join them."""
        entries, owners = dict(self.entries), dict(self.owners)
        for file in original.files:
            if file.old_path in absent:
                for path, entry in {file.path: None, file.old_path: file.old}.items():
                    entries.setdefault(path, entry)
                    owners[path] = (*owners.get(path, ()), original)
        present = (
            refit.paths - _paths(f for f in original.files if f.old_path in absent) if refit else ()
        )
        if refit and present:
            refitted = original.repository.entries(refit.commit, *present)
            for path in present:
                if refit.has_conflicts:  # A person has fitted it, so the file is unknown now.
                    del entries[path], owners[path]
                else:
                    entries[path] = refitted.get(path)
        return Absences(entries, owners)

    def _owners_near(self, original: Original, paths: set[str]) -> list[str]:
        """Those who changed the lines under and beside its hunks, or else all."""
        near, everyone = [], []
        for file in original.files:
            for path in {file.old_path, file.path} & paths:
                lines = _lines_around(file)
                for owner in self.owners[path]:
                    everyone.append(owner.name)
                    theirs = (other for other in owner.files if path in _paths([other]))
                    if any(lines & _changed_lines(other) or not other.old for other in theirs):
                        near.append(owner.name)
        return list(dict.fromkeys(near or everyone))


def explains(files: Iterable[FileDelta], problem: Finding) -> bool:
    """Return whether the lack of these changes can be what a check has found."""
    names = set(problem.names)
    if problem.kind.startswith("import"):
        names.update(part for fact in problem.facts for part in fact.split("."))
    for file in files:
        offered = _new_words(file) if file.path == problem.path else offered_names(file)
        if names & (offered | set(_DEFINITION.findall(_added_text(file)))):
            return True
    return False


def offered_names(file: FileDelta) -> set[str]:
    """Return the names that a change to a file gives other files, or gives another signature."""
    if not file.is_python:
        return set()
    text = _added_text(file)
    names = set(_DEFINITION.findall(text))
    if posixpath.basename(file.path) == "__init__.py":
        names |= _new_words(file)
    elif assigned := set(_ASSIGNMENT.findall(text)):
        names |= assigned & _new_words(file)
    if not file.old or file.path != file.old_path:
        names.add(modules.name_of_file(file.path).rpartition(".")[2])
    return names


def used_words(files: Iterable[FileDelta]) -> set[str]:
    """Return the words on the lines that some changes add."""
    return {word for file in files for word in re.findall(r"\w+", _added_text(file))}


def _new_words(file: FileDelta) -> set[str]:
    return used_words([file]) - set(re.findall(r"\w+", decode(file.before)))


def _added_text(file: FileDelta) -> str:
    return decode(b"\n".join(line for hunk in file.hunks for line in hunk.added))


def _paths(files: Iterable[FileDelta]) -> set[str]:
    return {path for file in files for path in (file.old_path, file.path)}


def _changed_lines(file: FileDelta) -> set[bytes]:
    return {line for hunk in file.hunks for line in (*hunk.removed, *hunk.added) if line.strip()}


def _lines_around(file: FileDelta) -> set[bytes]:
    old, lines = file.before.split(b"\n"), _changed_lines(file)
    for hunk in file.hunks:
        start, stop = hunk.old_range
        lines.update(old[max(start - 1, 0) : stop + 1])
    return lines
