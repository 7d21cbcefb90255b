"""Why a patch stopped, in one sentence with its evidence, and whose doing that is."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_fork import console
from vllm_fork.checks import upstreamed
from vllm_fork.checks.finding import Finding
from vllm_fork.git import Repository
from vllm_fork.merge.cherry_pick import Conflict
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.diff import Hunk
from vllm_fork.pysource import modules, renames, symbols, walking
from vllm_fork.pysource.nodes import Definition, Name, bound
from vllm_fork.pysource.symbols import Symbol
from vllm_fork.pysource.tracking import SymbolTracker
from vllm_fork.rebase.picking import Outcome, Pick
from vllm_fork.rebase.report import excerpt, wording
from vllm_fork.rebase.report.records import Cause, ConflictReport, NewLocation
from vllm_fork.series import delta
from vllm_fork.text import decode, encode

_STATES = {Outcome.PARKED: "parked", Outcome.CONFLICT: "in conflict", Outcome.FAILED: "stopped"}


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    sentence: str
    conflicts: Sequence[ConflictReport] = ()


def diagnose(
    pick: Pick, warnings: Sequence[Finding], picks: Sequence[Pick], target: Pin
) -> Diagnosis:
    """Return why a pick stopped. What our own patches explain is not put down to upstream."""
    tracker = SymbolTracker(pick.original.repository, pick.merged_from[0], pick.parent)
    conflicts = [_explain(tracker, pick, conflict, target) for conflict in pick.conflicts]
    if needed := [other for other in picks if other.name in pick.needs]:
        clauses = (
            f"{other.name}, which is {_STATES.get(other.outcome, 'left out')}" for other in needed
        )
        return Diagnosis(Cause.DEPENDENT, f"It builds on {', and on '.join(clauses)}.", conflicts)
    for conflict, report in zip(pick.conflicts, conflicts, strict=True):
        if conflict.unmerged.base and not conflict.unmerged.upstream:
            names = f": {wording.locations(report.names[:1])}" if report.names else ""
            return Diagnosis(
                Cause.DELETED, f"{_side(report)} deleted {report.path}{names}.", conflicts
            )
    for warning in warnings:
        if warning.kind == upstreamed.KIND:
            evidence = upstreamed.quoted(warning.facts)
            sentence = f"Upstream seems to have adopted this: it now has {evidence}."
            return Diagnosis(Cause.ADOPTED, sentence, conflicts)
    if pick.conflicts:
        cause, deed = _deed(tracker, pick.conflicts[0])
        return Diagnosis(cause, f"{_side(conflicts[0])} {deed}.", conflicts)
    if pick.tree == pick.parent:
        return Diagnosis(Cause.DEPENDENT, "It only undoes or repeats what another patch did.")
    problem = pick.problems[0]
    return Diagnosis(Cause.BROKEN, f"It merges, but is broken in {problem.path}: {problem.detail}.")


def _side(conflict: ConflictReport) -> str:
    return "Upstream" if conflict.is_upstreams else "The series"


def _explain(tracker: SymbolTracker, pick: Pick, conflict: Conflict, target: Pin) -> ConflictReport:
    repository, unmerged, source = tracker.repository, conflict.unmerged, pick.original.pin
    if pick.refit and pick.refit.has_conflicts and conflict.old_path in pick.refit.paths:
        return ConflictReport(
            unmerged.path, [f"it builds on {' and '.join(pick.refit.needs)} here"]
        )
    hunks = excerpt.touching(repository, conflict)
    diff = excerpt.of_conflict(repository, conflict, hunks)
    names = [] if unmerged.upstream else _locations(tracker, conflict)
    if not _is_upstreams(repository, conflict, hunks, source, target):
        reasons = ["the series and the patch both change it there"]
        return ConflictReport(unmerged.path, reasons, diff=diff, names=names)
    commits = excerpt.commits(repository, conflict, hunks, source, target)
    return ConflictReport(unmerged.path, conflict.reasons, True, diff, commits, names)


def _is_upstreams(
    repository: Repository, conflict: Conflict, hunks: list[Hunk], source: Pin, target: Pin
) -> bool:
    """Whether upstream's own trees differ in one of the lines at which the conflict is."""
    paths = conflict.old_path, conflict.unmerged.path
    old, new = (repository.entries(pin.commit, *paths) for pin in (source, target))
    if not any(conflict.unmerged.stages):
        return source.commit != target.commit
    if not (hunks and paths[0] in old and paths[1] in new):
        return old != new
    return bool(_lines(hunks) & _lines(delta.of_blobs(repository, old[paths[0]], new[paths[1]])))


def _lines(hunks: list[Hunk]) -> set[bytes]:
    return {line for hunk in hunks for line in hunk.lines}


def _deed(tracker: SymbolTracker, conflict: Conflict) -> tuple[Cause, str]:
    """What the other side did to a file that it still has."""
    unmerged, path = conflict.unmerged, conflict.unmerged.path
    if not unmerged.base:
        return Cause.REWRITTEN, f"has put something of its own at {path}"
    if not unmerged.ours:
        return Cause.REWRITTEN, f"rewrote {path}, which the patch deletes or renames"
    hunks = excerpt.touching(tracker.repository, conflict)
    if not hunks:
        return Cause.REWRITTEN, f"rewrote {path} in a way that git cannot merge by lines"
    patched = _patched(tracker.repository, conflict)
    for name, _ in patched:
        old, new = (Symbol(modules.name_of_file(file), name) for file in (conflict.old_path, path))
        if symbols.definition(tracker.old, old) and not symbols.definition(tracker.new, new):
            return _what_became_of(tracker, conflict, old)
    in_conflict = [
        name for name, hunk in patched if any(excerpt.touch(hunk, other) for other in hunks)
    ]
    place = f"`{'.'.join(in_conflict[0])}` in {path}" if in_conflict else path
    removed, added = sum(len(h.removed) for h in hunks), sum(len(h.added) for h in hunks)
    counts = f"added {console.count(added, 'line')}"
    if removed:
        counts = f"removed {console.count(removed, 'line')} and added {added}"
    return Cause.REWRITTEN, f"rewrote {place}: it {counts} where the patch edits that file"


def _what_became_of(
    tracker: SymbolTracker, conflict: Conflict, symbol: Symbol
) -> tuple[Cause, str]:
    path, location = conflict.unmerged.path, _location(tracker, symbol)
    if location.sure:
        moved = wording.locations([location])
        return Cause.REWRITTEN, f"rewrote {path}: {moved}, where the patch cannot follow"
    for depth in range(1, len(symbol.name) + 1):
        outer = Symbol(symbol.module, symbol.name[:depth])
        if new_name := _new_name(tracker, conflict, outer):
            return Cause.REWRITTEN, f"renamed `{'.'.join(outer.name)}` to `{new_name}` in {path}"
    hint = ", and no import or caller leads to a successor"
    if location.paths:
        hint = f": {wording.locations([location])}"
    return Cause.DELETED, f"deleted `{location.name}` from {path}{hint}"


def _new_name(tracker: SymbolTracker, conflict: Conflict, symbol: Symbol) -> str | None:
    """By upstream's callers, or else by the heading that stands where the old one stood."""
    base, upstream, _ = conflict.unmerged.stages
    here = Symbol(modules.name_of_file(conflict.unmerged.path), symbol.name)
    if not (base and upstream) or symbols.definition(tracker.new, here):
        return None
    if len(symbol.name) == 1 and (renamed := renames.find(tracker.old, tracker.new, symbol)):
        return renamed.name[0]
    heading = re.compile(rb"(\s*(?:class|def|async def) +)(\w+)")
    for hunk in delta.of_blobs(tracker.repository, base, upstream):
        old, new = (
            [m.groups() for line in side if (m := heading.match(line))]
            for side in (hunk.removed, hunk.added)
        )
        if len(old) == len(new) == 1 and old[0] == (new[0][0], encode(symbol.name[-1])):
            return decode(new[0][1])
    return None


def _patched(repository: Repository, conflict: Conflict) -> list[tuple[Name, Hunk]]:
    """The patch's hunks in a file, each after the class, method or function around it."""
    base, _, ours = conflict.unmerged.stages
    if not (base and ours and delta.is_python(conflict.old_path, base)):
        return []
    before, after, patched = repository.content(base), repository.content(ours), []
    for hunk in delta.of_blobs(repository, base, ours):
        text, line = (before, hunk.old_start) if hunk.removed else (after, hunk.new_start)
        around = walking.definitions_at(text, line)
        if name := tuple(node.name for node in around if isinstance(node, Definition))[:2]:
            patched.append((name, hunk))
    return patched


def _locations(tracker: SymbolTracker, conflict: Conflict) -> list[NewLocation]:
    """The names of a deleted file. Those that the patch changes come first."""
    if not delta.is_python(conflict.old_path, conflict.unmerged.base):
        return []
    defined = list(_top_level_names(tracker.repository.content(conflict.unmerged.base)))
    patched = [name[0] for name, _ in _patched(tracker.repository, conflict) if name[0] in defined]
    module, locations = modules.name_of_file(conflict.old_path), []
    for name in dict.fromkeys([*patched, *defined]):
        symbol = Symbol(module, (name,))
        location = _location(tracker, symbol)
        is_lost = name in patched and not location.paths
        if is_lost and (renamed := renames.find(tracker.old, tracker.new, symbol)):
            path = tracker.new.path(renamed.module) or str(renamed)
            location = NewLocation(name, [path], sure=True, renamed=renamed.name[0])
        locations.append(location)
    return locations


def _top_level_names(text: bytes) -> Iterator[str]:
    """Functions, classes and constants."""
    for statement, _ in modules.top_level(text):
        if isinstance(statement, Definition):
            yield statement.name
        elif not hasattr(statement, "names"):
            yield from filter(str.isupper, bound(statement))


def _location(tracker: SymbolTracker, symbol: Symbol) -> NewLocation:
    paths = sorted(
        {tracker.new.path(place.module) or str(place) for place in tracker.locate(symbol)}
    )
    return NewLocation(".".join(symbol.name), paths or tracker.same_name(symbol), sure=bool(paths))
