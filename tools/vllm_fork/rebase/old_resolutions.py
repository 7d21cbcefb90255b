"""The migration of resolutions in format 1: how their files were named, and what they held.

Their names are checksums of a `repr()` or of JSON with the messages of the time in it. So every
name, order and wording here must stay, whatever the checks say now.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vllm_fork import git, records, storage
from vllm_fork.checks import duplicates, imports
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.checks.types import judging
from vllm_fork.filetree import is_inside_tree
from vllm_fork.merge.three_way import UnmergedPath
from vllm_fork.rebase import resolution_file
from vllm_fork.rebase.resolution_file import Resolution
from vllm_fork.series.delta import FileDelta
from vllm_fork.series.stack import Index

_Files = dict[str, tuple[str, bytes] | None]
"""Each file's mode and content, or None for one that is absent."""


@dataclass(frozen=True)
class _WholeFiles:
    """A resolution that one clone remembered."""

    format: Literal[1]
    before: _Files
    after: _Files


@dataclass(frozen=True)
class Entry:
    """Upstream's side of a conflict that has no markers. Its `repr()` is in the key."""

    mode: str
    id: str


def was_a_stop(finding: Finding) -> bool:
    """Return whether a finding counts in an old key. The same import twice is now a warning."""
    return finding.severity is Severity.PROBLEM or finding.kind == "duplicate"


def find(
    folder: Path,
    files: Sequence[FileDelta],
    unmerged: Sequence[UnmergedPath],
    findings: Sequence[Finding],
) -> list[Path]:
    """Return the files of format 1 that a folder has for a stop."""
    problems = sorted(filter(was_a_stop, findings), key=lambda f: f.severity is Severity.PROBLEM)
    hunks = [(hunk.removed, hunk.added) for file in files for hunk in file.hunks]
    named = [(_kind(problem), problem.path, list(problem.facts)) for problem in problems]
    key = hunks, list(map(_conflict, unmerged)) or _worded(files, problems) or named
    committed = folder.glob(f"*-{hashlib.sha256(records.encode(key)).hexdigest()[:16]}.json")
    return [*sorted(committed), *folder.glob(f"{storage.key(key)}.json")]


def has_whole_files(file: Path) -> bool:
    return bool(re.fullmatch("[0-9a-f]{16}", file.stem))


def convert(index: Index, file: Path) -> Resolution:
    """Return a resolution that holds whole files as one that holds a diff."""
    stored, repository = records.read(file, _WholeFiles, "It is not used."), index.repository
    empty = repository.store(b"", "tree")

    def tree(files: _Files) -> str:
        entries = {
            path: git.Entry(stored_file[0], repository.store(stored_file[1]))
            for path, stored_file in files.items()
            if stored_file and is_inside_tree(path)
        }
        return index.put(empty, entries)

    return resolution_file.between(
        repository, file.name, "", tree(stored.before), tree(stored.after)
    )


def _conflict(path: UnmergedPath) -> object:
    upstream = path.upstream and Entry(path.upstream.mode, path.upstream.id)
    return path.regions or (path.path, upstream, path.ours is None)


def _kind(problem: Finding) -> str:
    return "import" if problem.kind == "import-renamed" else problem.kind


def _worded(files: Sequence[FileDelta], problems: list[Finding]) -> list[tuple[str, str, str]]:
    added = {file.path for file in files if not file.old}
    ranked = [
        (rank, (_kind(problem), problem.path, words.partition(" (line")[0]))
        for problem in problems
        for rank, words in _wording(problem, problem.path in added)
    ]
    return [entry for _, entry in sorted(ranked, key=lambda pair: pair[0])]


def _wording(problem: Finding, is_new_file: bool) -> Iterator[tuple[int, str]]:
    """A problem's rank in the key and its message, if that was in the key."""
    facts = problem.facts
    match problem.kind, problem.rule:
        case "compile", _:
            yield 0, f"it {'does not compile' if is_new_file else 'no longer compiles'}: {facts[0]}"
        case "undefined", _:
            yield 1, f"`{facts[0]}` is undefined"
        case "duplicate", duplicates.MODULE:
            yield 4, f"{facts[0]} and {facts[1]} are both there, as one module name"
        case "duplicate", noun:
            yield 2, f"the {noun} `{facts[0]}` is there {facts[1]} times"
        case "field", judging.REQUIRED_FIELD:
            yield 3, f"the required field `{facts[0]}` follows `{facts[1]}`, which has a default"
        case "misplaced", _:
            was, now = (f"`{chain}`" if chain else "the top of the module" for chain in facts)
            yield 5, f"a hunk that was written for {was} is now in {now}"
        case _, imports.RULE:
            yield 6, f"`{facts[0]}` no longer exists"
