"""The sentences of a report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_fork import console
from vllm_fork.checks import ranking
from vllm_fork.checks.finding import Finding
from vllm_fork.gate import listed_tests
from vllm_fork.merge.note import Note
from vllm_fork.rebase.interdiff import Interdiff
from vllm_fork.rebase.picking import Outcome
from vllm_fork.rebase.report.records import ConflictReport, NewLocation, PatchReport, Report
from vllm_fork.rebase.surroundings import ClassChange

_CHANGED_SHOWN = 3
_OUTCOMES = {
    Outcome.CLEAN: "merged cleanly",
    Outcome.RESOLVED: "resolved automatically",
    Outcome.REMEMBERED: "resolved as remembered",
    Outcome.MANUAL: "resolved by hand",
    Outcome.MERGED: "dropped, as upstream has merged it",
    Outcome.SKIPPED: "dropped on request",
    Outcome.PARKED: "parked",
    Outcome.CONFLICT: "conflict",
    Outcome.FAILED: "failed verification",
    Outcome.WAITING: "not reached yet",
}


@dataclass(frozen=True)
class ReportLine:
    """One labelled line of a report, with the diff that goes under it."""

    label: str
    text: str
    diff: str = ""
    is_whole: bool = False
    """Whether a part of the diff would mislead, so that it is never cut short."""


def title(report: Report) -> str:
    transaction = report.transaction
    series, old, new = transaction.series, transaction.source.release, transaction.target.release
    if transaction.variant:
        return f"{series} {old} with {transaction.variant.carry_options}"
    if not transaction.brings_patches:
        return f"{series} {old} to {new}"
    written_for = f", from {old}" if transaction.source != transaction.target else ""
    return f"{transaction.command.capitalize()} on {series} {new}{written_for}"


def outcome(report: Report, patch: PatchReport) -> str:
    if patch.outcome is Outcome.MERGED and patch.is_new:
        return "dropped, as it would change nothing"
    if patch.outcome is Outcome.SKIPPED and report.transaction.variant:
        return "left out with its feature"
    return _OUTCOMES[patch.outcome]


def effect(patch: PatchReport) -> str:
    """Return whether a patch's effect has changed."""
    if not patch.effect:
        return ""
    return "same effect" if patch.effect.is_same else "effect changed"


def summary(report: Report) -> str:
    """Return the sentence that counts the outcomes."""
    tally = Counter(patch.outcome for patch in report.patches)
    parts = [f"{tally[kind]} {kind}" for kind in Outcome if tally[kind]]
    text = console.count(tally.total(), "patch") + (f": {', '.join(parts)}." if parts else ".")
    if problems := report.overlay.problems:
        text += f" The overlay has {console.count(len(problems), 'problem')}."
    for file in dict.fromkeys(change.file for change in report.tests):
        changes = [change for change in report.tests if change.file == file]
        gone = sum(not change.now for change in changes)
        moved = sum(change.now != (change.entry,) for change in changes) - gone
        if parts := [f"{n} {word}" for n, word in ((moved, "moved"), (gone, "gone")) if n]:
            text += f" Tests listed in {file}: {', '.join(parts)}."
    return text


def patch_lines(report: Report, patch: PatchReport) -> Iterator[ReportLine]:
    if patch.stop:
        yield ReportLine("why", f"{patch.stop.detail} Next: {patch.stop.next}.")
    for conflict in patch.conflicts:
        yield from _conflict_lines(conflict)
    yield from (_line("problem", problem) for problem in patch.problems)
    yield from (_line("warning", w) for w in patch.warnings if not ranking.is_about_tests(w))
    yield from (ReportLine("auto", _note(note)) for note in patch.notes)
    if patch.effect:
        yield from _effect_lines(patch.effect)
    told: list[ClassChange] = []
    for earlier in report.patches if patch.classes else ():
        if earlier is patch:
            break
        told += earlier.classes
    around = patch.changed_around if patch.effect else ()
    yield from (ReportLine("review", line) for line in review(patch.classes, around, told))


def overlay_lines(report: Report) -> Iterator[ReportLine]:
    overlay = report.overlay
    groups = {"problem": overlay.problems, "warning": overlay.warnings, "fixed": overlay.fixed}
    for label, findings in groups.items():
        yield from (_line(label, finding) for finding in findings)


def test_sections(report: Report) -> dict[str, list[ReportLine]]:
    """Return the lines on tests, which end a report: the listed ones, and then the warnings."""
    sections: dict[str, list[ReportLine]] = defaultdict(list)
    for change in sorted(report.tests, key=lambda change: bool(change.now)):
        lines = listed_tests.describe(change)
        sections[f"patchset/{change.file}"] += [ReportLine(label, text) for label, text in lines]
    for patch in report.patches:
        for warning in filter(ranking.is_about_tests, patch.warnings):
            sections[f"tests, with {patch.name}"].append(_line("warning", warning))
    return sections


def obstacles(report: Report) -> list[str]:
    """Return a line for each conflict and each problem."""
    lines = []
    for patch in report.patches:
        if patch.outcome.stops:
            lines += [f"{patch.name}: {c.path}: {r}" for c in patch.conflicts for r in c.reasons]
            lines += [f"{patch.name}: {_finding(problem)}" for problem in patch.problems]
    return lines + [f"the overlay: {_finding(problem)}" for problem in report.overlay.problems]


def remarks(report: Report) -> list[str]:
    """Return what is worth saying of a transaction that has landed, if it has no report."""
    lines = []
    for patch in report.patches:
        if patch.stop:
            lines.append(f"{patch.name} is parked too. {patch.stop.detail}")
        else:
            texts = [*map(_finding, patch.problems), *map(_note, patch.notes)]
            lines += [f"{patch.name}: {text}" for text in texts]
    return lines + [f"the overlay: {_finding(problem)}" for problem in report.overlay.problems]


def locations(names: Sequence[NewLocation]) -> str:
    """Return a clause for names that have all gone to one place."""
    first, listed = names[0], ", ".join(f"`{location.name}`" for location in names)
    paths = " or ".join(first.paths[:3])
    if not paths:
        return f"{listed} {'is' if len(names) == 1 else 'are'} gone"
    if first.renamed:
        return f"{listed} is now `{first.renamed}` in {paths}"
    if first.sure:
        return f"{listed} moved to {paths}"
    return f"{listed} may have moved to {paths}, though no import or caller leads there"


def review(
    classes: Sequence[ClassChange], around: Sequence[str], told: Sequence[ClassChange] = ()
) -> list[str]:
    """Return what upstream did around a patch. Only lists of changed members are ever cut short.

    `around` names the changed definitions that hold a hunk, and `told` is what the report has said
    under earlier patches. A class gets a line of its own if it has gained or lost members.
    """
    lines, brief = [], []
    for change in classes:
        others = [m for m in change.changed if f"{change.name}.{m} in {change.path}" not in around]
        changed = ", ".join(others[:_CHANGED_SHOWN])
        if len(others) > _CHANGED_SHOWN:
            changed += f" and {len(others) - _CHANGED_SHOWN} more"
        if change in told:
            brief.append(f"{change.name} (see above)")
        elif change.added or change.removed:
            added = ", ".join(f"`{member}`" for member in change.added)
            clauses = {"added": added, "removed": ", ".join(change.removed), "changed": changed}
            what = "; ".join(f"{verb} {members}" for verb, members in clauses.items() if members)
            lines.append(f"in class {change.name}, upstream {what} ({change.path})")
        elif changed:
            brief.append(f"{change.name} ({changed})")
    titles = [f"{change.name} in {change.path}" for change in classes]
    if definitions := [name for name in around if name not in titles]:
        lines.append(f"upstream also changed {', '.join(definitions)}")
    if brief:
        lines.append(f"upstream changed other members of {', '.join(brief)}")
    return lines


def clipped(line: ReportLine, limit: int | None) -> list[str]:
    """Return the lines of a diff, cut to `limit` with a note of how many are left out."""
    lines = line.diff.removesuffix("\n").split("\n") if line.diff else []
    if limit is None or line.is_whole or len(lines) <= limit:
        return lines
    return [*lines[:limit], f"… and {len(lines) - limit} more lines"]


def _conflict_lines(conflict: ConflictReport) -> Iterator[ReportLine]:
    for reason in conflict.reasons:
        yield ReportLine("conflict", f"{conflict.path}: {reason}")
    if conflict.names:
        groups = defaultdict(list)
        for name in conflict.names:
            groups[name.sure, name.renamed, *name.paths].append(name)
        yield ReportLine("names", "; ".join(map(locations, groups.values())))
    if conflict.diff:
        label = "upstream" if conflict.is_upstreams else "series"
        yield ReportLine(label, f"its change to {conflict.path}:", conflict.diff, is_whole=True)
    for commit, subject in conflict.commits[:10]:
        yield ReportLine("commit", f"{commit[:12]} {subject}")


def _effect_lines(effect: Interdiff) -> Iterator[ReportLine]:
    before, after = effect.files_before, effect.files_after
    for words, ones, others in ("no longer", before, after), ("now", after, before):
        if paths := [path for path in ones if path not in others]:
            yield ReportLine("effect", f"it {words} touches {', '.join(paths)}")
    for words, lines in ("no longer makes", effect.no_longer), ("now makes", effect.newly):
        if lines:
            yield ReportLine("effect", f"it {words} these changes:", "\n".join(lines) + "\n")


def _line(label: str, finding: Finding) -> ReportLine:
    return ReportLine(label, _finding(finding))


def _finding(finding: Finding) -> str:
    where = "" if finding.kind.startswith("import") else finding.where
    fix = f". The fix is mechanical: `{finding.fix}`" if finding.fix else ""
    return _placed(finding.path, where, finding.detail + fix)


def _note(note: Note) -> str:
    return _placed(note.path, note.where, note.detail)


def _placed(path: str, where: str, text: str) -> str:
    place = ", ".join(filter(None, (path, where)))
    return f"{place}: {text}" if place else text
