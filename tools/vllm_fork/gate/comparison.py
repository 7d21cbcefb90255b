"""Judge our wheel's results against the official wheel's, test by test."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vllm_fork import console
from vllm_fork.gate import failures
from vllm_fork.gate.runner import (
    CRASHED,
    HUNG,
    NOT_RUN,
    OWN,
    PASSED,
    PATCHED,
    SKIPPED,
    UPSTREAM,
    VANISHED,
    TestJob,
    TestResult,
    TestResults,
)
from vllm_fork.gate.selection import Selection
from vllm_fork.gate.settings import GateSettings, covers

WheelResults = Mapping[TestJob, TestResults]


class Status(enum.StrEnum):
    """How a test's results on the two wheels compare. The verdict calls it `standing`."""

    PASSED = "passed"
    PASSED_ON_OURS = "passed_on_ours"
    """In a quick run: it passed on our wheel, so the official wheel did not run it."""
    FLAKY = "flaky"
    SKIPPED = "skipped"
    FAILS_ON_BOTH = "fails_on_both"
    FAILS_DIFFERENTLY = "fails_differently"
    """It fails on both wheels, but not alike, so upstream's failure may hide one of ours."""
    NEWLY_PASSING = "newly_passing"
    INTENDED = "intended"
    REGRESSED = "regressed"
    BROKEN = "broken"
    """It has no pass on stock to lose, but is ours to get right, or it hangs or crashes."""

    @property
    def fails(self) -> bool:
        return self in (Status.REGRESSED, Status.BROKEN)

    @property
    def is_notable(self) -> bool:
        return self not in (Status.PASSED, Status.PASSED_ON_OURS, Status.SKIPPED)


@dataclass(frozen=True)
class Case:
    """One test, with its result on each wheel."""

    job: TestJob
    name: str
    stock: TestResult | None
    ours: TestResult
    status: Status
    excuses: list[tuple[TestJob, str]]
    """The tests whose failure on the official wheel is why this one does not fail the gate."""


def cases(
    stock: WheelResults,
    ours: WheelResults,
    flaky: set[tuple[TestJob, str]],
    differences: Mapping[str, str],
) -> Iterator[Case]:
    """Yield a case for every test that either wheel has."""
    for job, results in ours.items():
        before = stock.get(job, {})
        unpatched = TestJob(UPSTREAM, job.file)
        original = stock.get(unpatched, {}) if job.suite == PATCHED else {}
        cause = results.get(job.file, TestResult(VANISHED, message="it was not collected")).message
        for name in before | results:
            theirs, mine = before.get(name), results.get(name, TestResult(VANISHED, message=cause))
            status = _status(job.suite, theirs, mine, original.get(name))
            is_excused = job.suite == UPSTREAM and any(covers(e, name) for e in differences)
            if status is Status.REGRESSED and is_excused:
                status = Status.INTENDED
            elif (job, name) in flaky:
                status = Status.FLAKY
            excuses = []
            if status in (Status.FAILS_ON_BOTH, Status.FAILS_DIFFERENTLY, Status.SKIPPED):
                grounds = {unpatched: original.get(name), job: theirs}
                excuses = [(each, name) for each, result in grounds.items() if _has_failed(result)]
            yield Case(job, name, theirs, mine, status, excuses)


def _has_failed(result: TestResult | None) -> bool:
    return result is not None and result.outcome not in (PASSED, SKIPPED, NOT_RUN)


def _status(
    suite: str, stock: TestResult | None, ours: TestResult, original: TestResult | None
) -> Status:
    """`original` is stock's result for upstream's version of a test in a file that is patched."""
    if ours.outcome == PASSED:
        if stock and stock.outcome == NOT_RUN:
            return Status.PASSED_ON_OURS
        is_same = suite == OWN or (stock and stock.outcome == PASSED)
        return Status.PASSED if is_same else Status.NEWLY_PASSING
    if stock and stock.outcome == PASSED:
        return Status.REGRESSED
    if ours.outcome in (SKIPPED, VANISHED):
        return Status.SKIPPED
    is_upstreams_fault = _has_failed(stock) and (suite == UPSTREAM or _has_failed(original))
    if ours.outcome in (HUNG, CRASHED) or not (stock and is_upstreams_fault):
        return Status.BROKEN
    return Status.FAILS_ON_BOTH if failures.are_alike(stock, ours) else Status.FAILS_DIFFERENTLY


def passing_on_both(every: list[Case]) -> list[Case]:
    """Return those of upstream's tests that passed on both wheels."""
    passing = (Status.PASSED, Status.FLAKY)
    upstream = (case for case in every if case.job.suite == UPSTREAM)
    return [c for c in upstream if c.status in passing and c.stock and c.stock.outcome == PASSED]


def objections(
    every: list[Case], selection: Selection, settings: GateSettings, quick: bool
) -> Iterator[str]:
    """Yield each reason why the gate fails. With none, it passes."""
    for status, text in (
        (Status.REGRESSED, "passed on the official wheel but not on ours"),
        (Status.BROKEN, "hung, crashed, or failed with no failure of upstream's to excuse it"),
    ):
        if number := sum(case.status is status for case in every):
            yield f"{console.count(number, 'test')} {text}."
    uncompared = [case for case in every if case.status is Status.PASSED_ON_OURS]
    passing = len(passing_on_both(every)) + sum(c.job.suite == UPSTREAM for c in uncompared)
    if passing < settings.minimum:
        where = "our wheel" if quick else "both wheels"
        yield f"{passing} upstream tests passed on {where}, of {settings.minimum} needed."
    proven = {c.job.file for c in every if c.stock and c.stock.outcome == PASSED}
    proven |= {case.job.file for case in uncompared}
    for entry, files in selection.standing.items():
        if proven.isdisjoint(files):
            yield f"No test of {entry} passed on the official wheel, so it checks nothing here."
    if selection.own and not any(c.job.suite == OWN and c.ours.outcome == PASSED for c in every):
        yield "None of the fork's own tests passed."
    for entry in settings.differences:
        named = [c for c in every if c.job.suite == UPSTREAM and covers(entry, c.name)]
        cannot_tell = named and all(case.status is Status.SKIPPED for case in named)
        if not cannot_tell and not any(case.status is Status.INTENDED for case in named):
            yield f"{entry} is listed under [differences] but does not differ. Remove it."


def unreached(every: list[Case], selection: Selection) -> list[str]:
    """Return the patched files that no passing test imports."""
    ran = {case.job.file for case in every if case.ours.outcome == PASSED and case.job.suite != OWN}
    return [path for path, users in selection.users.items() if ran.isdisjoint(users)]
