"""Judge our wheel's results against the official wheel's, test by test."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vllm_fork import console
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
    Job,
    Result,
    Results,
)
from vllm_fork.gate.selection import Selection
from vllm_fork.gate.settings import Settings, covers

Run = Mapping[Job, Results]


class Standing(enum.StrEnum):
    PASSED = "passed"
    PASSED_ON_OURS = "passed_on_ours"
    """In a quick run: it passed on our wheel, so the official wheel did not run it."""
    FLAKY = "flaky"
    SKIPPED = "skipped"
    FAILS_ON_BOTH = "fails_on_both"
    NEWLY_PASSING = "newly_passing"
    INTENDED = "intended"
    REGRESSED = "regressed"
    BROKEN = "broken"
    """It has no pass on stock to lose, but is ours to get right, or it hangs or crashes."""

    @property
    def fails(self) -> bool:
        return self in (Standing.REGRESSED, Standing.BROKEN)

    @property
    def is_notable(self) -> bool:
        return self not in (Standing.PASSED, Standing.PASSED_ON_OURS, Standing.SKIPPED)


@dataclass(frozen=True)
class Case:
    job: Job
    name: str
    stock: Result | None
    ours: Result
    standing: Standing


def cases(
    stock: Run, ours: Run, flaky: set[tuple[Job, str]], differences: Mapping[str, str]
) -> Iterator[Case]:
    for job, results in ours.items():
        before = stock.get(job, {})
        original = stock.get(Job(UPSTREAM, job.file), {}) if job.suite == PATCHED else {}
        cause = results.get(job.file, Result(VANISHED, message="it was not collected")).message
        for name in before | results:
            theirs, mine = before.get(name), results.get(name, Result(VANISHED, message=cause))
            standing = _standing(job.suite, theirs, mine, original.get(name))
            is_excused = job.suite == UPSTREAM and any(covers(e, name) for e in differences)
            if standing is Standing.REGRESSED and is_excused:
                standing = Standing.INTENDED
            elif (job, name) in flaky:
                standing = Standing.FLAKY
            yield Case(job, name, theirs, mine, standing)


def _standing(suite: str, stock: Result | None, ours: Result, original: Result | None) -> Standing:
    """`original` is stock's result for upstream's version of a test in a file that is patched."""
    if ours.outcome == PASSED:
        if stock and stock.outcome == NOT_RUN:
            return Standing.PASSED_ON_OURS
        is_same = suite == OWN or (stock and stock.outcome == PASSED)
        return Standing.PASSED if is_same else Standing.NEWLY_PASSING
    if stock and stock.outcome == PASSED:
        return Standing.REGRESSED
    if ours.outcome in (SKIPPED, VANISHED):
        return Standing.SKIPPED
    is_upstreams_fault = stock and (
        suite == UPSTREAM or (original and original.outcome not in (PASSED, SKIPPED))
    )
    if ours.outcome in (HUNG, CRASHED) or not is_upstreams_fault:
        return Standing.BROKEN
    return Standing.BROKEN if stock and stock.outcome == SKIPPED else Standing.FAILS_ON_BOTH


def passing_on_both(every: list[Case]) -> list[Case]:
    passing = (Standing.PASSED, Standing.FLAKY)
    upstream = (case for case in every if case.job.suite == UPSTREAM)
    return [c for c in upstream if c.standing in passing and c.stock and c.stock.outcome == PASSED]


def objections(
    every: list[Case], selection: Selection, settings: Settings, quick: bool
) -> Iterator[str]:
    """Why the gate fails. With none, it passes."""
    for standing, text in (
        (Standing.REGRESSED, "passed on the official wheel but not on ours"),
        (Standing.BROKEN, "hung, crashed, or failed with no failure of upstream's to excuse it"),
    ):
        if number := sum(case.standing is standing for case in every):
            yield f"{console.count(number, 'test')} {text}."
    uncompared = [case for case in every if case.standing is Standing.PASSED_ON_OURS]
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
        cannot_tell = named and all(case.standing is Standing.SKIPPED for case in named)
        if not cannot_tell and not any(case.standing is Standing.INTENDED for case in named):
            yield f"{entry} is listed under [differences] but does not differ. Remove it."


def unreached(every: list[Case], selection: Selection) -> list[str]:
    ran = {case.job.file for case in every if case.ours.outcome == PASSED and case.job.suite != OWN}
    return [path for path, users in selection.users.items() if ran.isdisjoint(users)]
