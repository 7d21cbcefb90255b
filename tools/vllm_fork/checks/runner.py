"""The list of checks, and how it is run. What has not changed is not checked again."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from vllm_fork import console, storage
from vllm_fork.checks import (
    attributes,
    compiles,
    duplicates,
    hunk_location,
    imports,
    interfaces,
    look_alikes,
    names,
    order,
    positions,
    upstreamed,
)
from vllm_fork.checks.change import Change, MergedSeries
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.checks.types import check as types
from vllm_fork.series import delta
from vllm_fork.sync import packages
from vllm_fork.text import decode, encode

CHECKS: tuple[Callable[[Change], Iterable[Finding]], ...] = (
    compiles.check,
    duplicates.check,
    hunk_location.check,
    imports.check,
    attributes.check,
    positions.check,
    look_alikes.check,
    names.check,
    order.check,
    upstreamed.check,
    types.check,
)

_TOO_DEEP = "its code is nested too deeply to verify"


@dataclass(frozen=True)
class Results:
    """What the checks found in one state of a series, by the name of each change."""

    tree: str
    checksums: dict[str, str]
    findings: dict[str, list[Finding]]


def run(series: MergedSeries, earlier: Results | None = None) -> Results:
    """Check a series. `earlier` is for the same patches and pins, before somebody's edits."""
    checksums = {change.name: _checksum(change) for change in series.changes}
    known: dict[str, list[Finding]] = {}
    if earlier:
        known, series.stale_paths = _still_valid(series, checksums, earlier)
    findings = {}
    total = len(series.changes) - len(known)
    with console.progress("Checking the result", total if total > 10 else None) as advance:
        for change in series.changes:
            if change.name in known:
                subject = replace(change, old_files=[], new_files=[], unseen_files=[])
            elif _can_have_broken(change):
                subject = replace(change)  # So that its trees' texts go when it is done.
            else:
                subject = replace(change, old_files=[], new_files=[])
            findings[change.name] = _without_repeats(known.get(change.name, []), _check(subject))
            advance(change.name not in known)
    return Results(series.after, checksums, findings)


def _check(change: Change) -> list[Finding]:
    findings: list[Finding] = []
    for check in CHECKS:
        try:
            findings += check(change)
        except RecursionError:
            path = change.new_files[0].path if len(change.new_files) == 1 else ""
            findings.append(Finding("unverified", path, _TOO_DEEP, severity=Severity.WARNING))
    return findings


def _can_have_broken(change: Change) -> bool:
    """Whether its own lines need a look. One that is in conflict has to wait."""
    if change.is_overlay:
        pin = change.series.pin
        name = packages.main_folder(change.series.repository, pin) if pin.is_package else pin.name
        if name.encode() not in _with_path(change):
            return False
    is_gone = change.merged.tree == change.upstream.tree
    return not (change.unmerged or is_gone or change.merged.tree == change.ours.tree)


def _with_path(change: Change) -> bytes:
    (file,) = change.new_files
    return encode(file.path) + file.after


def _checksum(change: Change) -> str:
    files = [(file.path, file.old, file.new) for file in (*change.old_files, *change.new_files)]
    return storage.key(files, list(change.unmerged), change.moves is None)


def _still_valid(
    series: MergedSeries, checksums: dict[str, str], earlier: Results
) -> tuple[dict[str, list[Finding]], set[str]]:
    """Return the findings of the changes that need no second look, and the files that do.

    A change needs one if it had a problem, or if one of its files has been edited or uses a name
    that an edited file offers differently.
    """
    repository = series.repository
    edits = delta.between(repository, earlier.tree, series.after)
    undone = delta.between(repository, series.after, earlier.tree)
    offered = interfaces.compare([*edits, *undone])
    edited = {path for file in edits for path in (file.old_path, file.path)}
    valid, stale_paths = {}, set(edited)
    for change in series.changes:
        findings = earlier.findings.get(change.name, [])
        paths = {file.path for file in change.new_files} | {finding.path for finding in findings}
        is_valid = (
            earlier.checksums.get(change.name) == checksums[change.name]
            and edited.isdisjoint(paths)
            and all(finding.severity is Severity.WARNING for finding in findings)
            and not any(offered.may_affect(_words(file.after)) for file in change.new_python)
        )
        if is_valid:
            valid[change.name] = findings
        else:
            stale_paths |= paths | {file.old_path for file in change.new_files}
    return valid, stale_paths


def _words(text: bytes) -> set[str]:
    return set(re.findall(r"\w+", decode(text)))


def _without_repeats(known: list[Finding], new: list[Finding]) -> list[Finding]:
    """Return each fault once.

    Of an import, our own finding tells more than ty's. Of an attribute, ty's is the sure one.
    """
    seen = {(finding.identity, finding.where) for finding in known}
    findings = known + [
        finding for finding in dict.fromkeys(new) if (finding.identity, finding.where) not in seen
    ]
    problems = [finding for finding in findings if finding.severity is Severity.PROBLEM]
    lost = {
        (problem.path, part)
        for problem in problems
        if problem.rule == imports.RULE
        for part in problem.facts[0].split(".")
    }
    sure = {_subject(problem) for problem in problems if problem.kind == "attribute"}

    def is_repeat(finding: Finding) -> bool:
        if finding.rule == attributes.RULE:
            return _subject(finding) in sure
        is_from_ty = finding.kind in ("import", "attribute") and finding.rule != imports.RULE
        return is_from_ty and _subject(finding) in lost

    return [finding for finding in findings if not is_repeat(finding)]


def _subject(finding: Finding) -> tuple[str, str]:
    return finding.path, "".join(finding.names[-1:])
