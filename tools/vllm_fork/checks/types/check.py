"""Type-check a whole merged series at once, and give each new fault to its change."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

from vllm_fork import console
from vllm_fork.checks.change import Change, MergedSeries
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.checks.types import blame, judging
from vllm_fork.checks.types.checkout import SUFFIXES, Checkout
from vllm_fork.checks.types.comparison import Comparison
from vllm_fork.checks.types.faults import Fault, Key
from vllm_fork.checks.types.ty import UNDEFINED
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Vendoring
from vllm_fork.process import CommandFailed
from vllm_fork.series import delta
from vllm_fork.sync import packages


def check(change: Change) -> list[Finding]:
    """Return a change's share of what ty finds in its series."""
    return _check_series(change.series).get(change.name, [])


@lru_cache(maxsize=1)
def _check_series(series: MergedSeries) -> dict[str, list[Finding]]:
    findings = defaultdict(list)
    try:
        if comparison := _comparison(series):
            for change, finding in _findings(comparison):
                findings[change.name].append(finding)
    except CommandFailed as failure:
        cause = f"The type check failed:{failure.tail}"
        if series.is_strict:
            raise ForkError(cause, "With --no-verify, it goes on without one.") from None
        console.warn(cause)
    return findings


def _comparison(series: MergedSeries) -> Comparison | None:
    """None if nothing can have broken."""
    if series.after == series.current:
        return None
    stale = series.stale_paths
    by_patches = [
        file
        for file in delta.between(series.repository, series.base, series.after)
        if file.old_path.endswith(SUFFIXES) or file.path.endswith(SUFFIXES)
    ]
    changed = [file for file in by_patches if stale is None or file.path in stale]
    whole = {path for path in series.overlay if stale is None or path in stale}
    whole |= {path for path in stale or () if path.endswith(SUFFIXES)} - {f.path for f in changed}
    if not (changed or whole) or (not by_patches and series.base == series.current):
        return None
    paths = [path for file in by_patches for path in (file.old_path, file.path)]
    paths += [file.path for change in series.changes for file in change.old_python]
    vendor = series.pin.vendor
    roots = {path.partition("/")[0] for path in paths}
    roots.add(packages.main_folder(series.repository, series.pin))
    checkout = _checkout(series.repository, series.scratch, frozenset(roots), vendor)
    return Comparison(checkout, series, changed, whole)


@lru_cache(maxsize=1)
def _checkout(
    repository: Repository, scratch: Path, roots: frozenset[str], vendor: Vendoring | None
) -> Checkout:
    """One for all the rounds of a transaction, each of which then writes only what differs."""
    return Checkout(repository, Path(tempfile.mkdtemp(dir=scratch)), roots, vendor)


def _findings(comparison: Comparison) -> Iterator[tuple[Change, Finding]]:
    checkout, series = comparison.checkout, comparison.series
    new, written = comparison.new_faults()
    if not any(patch.unseen_files for patch in series.patches):
        written = []  # The fork has had them all along.
    groups = defaultdict(list)
    for fault in sorted(new + written, key=_order):
        message = "" if fault.rule == UNDEFINED else fault.message
        groups[*_owner(comparison, fault), fault.path, fault.key, message].append(fault)
    firsts = [faults[0] for (_, is_pending, *_), faults in groups.items() if not is_pending]
    unexplained = [fault for fault in firsts if fault.rule in judging.NEED_NOTES]
    notes, is_written = checkout.explain(series.after, unexplained), set(written).__contains__
    for (change, is_pending, path, *_), faults in groups.items():
        old_files, files = checkout.files(series.before), checkout.files(series.after)
        fault, note = faults[0], notes.get(faults[0], "")
        if is_pending:
            severity = Severity.PENDING
        elif judging.is_certain(fault, note, old_files, files):
            severity = Severity.WARNING if is_written(fault) else Severity.PROBLEM
        elif is_written(fault):
            continue
        else:
            severity = Severity.WARNING
        if finding := judging.finding(faults, files[path], note, severity):
            yield change, finding


def _owner(comparison: Comparison, fault: Fault) -> tuple[Change, bool]:
    """The change that a fault is reported for, and whether it has to wait for a conflict."""
    series = comparison.series
    is_pending = comparison.awaits_a_conflict(fault)
    if fault.path in series.overlay:
        return series.overlay[fault.path], is_pending
    if is_pending:
        return next(patch for patch in series.patches if patch.unmerged), True
    if not series.patches:
        return series.changes[0], False
    culprit = series.patches[blame.culprit(series.patches, fault, partial(comparison.is_in, fault))]
    return culprit, bool(culprit.unmerged)


def _order(fault: Fault) -> tuple[str, Key, int]:
    """Undefined names go by name, and the rest by line."""
    return fault.path, fault.key if fault.rule == UNDEFINED else (), fault.lines[0]
