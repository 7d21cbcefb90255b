"""Run the chosen files on both wheels, and retry what is in doubt."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_fork import console
from vllm_fork.build.wheel_info import BuiltWheel
from vllm_fork.gate import verdict
from vllm_fork.gate.baseline import Baseline
from vllm_fork.gate.comparison import Case
from vllm_fork.gate.harness import Harness
from vllm_fork.gate.journal import Journal
from vllm_fork.gate.options import GateOptions
from vllm_fork.gate.retries import Results
from vllm_fork.gate.runner import (
    NOT_RUN,
    OWN,
    PASSED,
    PATCHED,
    UPSTREAM,
    TestJob,
    TestResult,
    TestResults,
)
from vllm_fork.gate.selection import Selection


@dataclass(frozen=True)
class _Step:
    """One pass over some files, on one of the wheels."""

    title: str
    is_official: bool
    retry: int = 0

    @property
    def name(self) -> str:
        return f"official={self.is_official} retry={self.retry}"


_OFFICIAL = _Step("on the official wheel", is_official=True)
_OURS = _Step("on our wheel", is_official=False)


def run(
    harness: Harness, chosen: Selection, wheel: BuiltWheel, folder: Path, options: GateOptions
) -> list[Case]:
    """Return every test with its results. What `folder`'s journal has is not run again."""
    shared = [TestJob(UPSTREAM, file) for file in chosen.upstream]
    shared += [TestJob(PATCHED, file) for file in chosen.patched]
    with harness.install(wheel.checked_paths(), wheel.version) as venv:
        conditions = harness.conditions(venv)
    baseline, journal = Baseline(conditions), Journal(folder / verdict.JOURNAL, conditions)
    steps = _Steps(harness, wheel, journal, folder / verdict.LOGS)

    unstarted = [job for job in shared if journal.read(_OFFICIAL.name, job) is None]
    stock = {} if options.afresh else baseline.cached(unstarted)
    missing = [job for job in shared if job not in stock]
    if not options.quick:
        stock |= steps.run(_OFFICIAL, missing, baseline.keep)
    ours = steps.run(_OURS, [*(TestJob(OWN, file) for file in chosen.own), *shared])
    if options.quick:
        stock |= _run_official_on_the_rest(steps, missing, ours)

    results = Results(stock, ours, set(shared) - set(missing), harness.settings, options.quick)
    for number in itertools.count(1):
        if due := results.due_on_stock():
            step = _Step("again, to confirm upstream's failures", is_official=True, retry=number)
            for retry, new in steps.run(step, list(due)).items():
                results.update_stock(retry, due[retry], new)
                if retry.whole in results.cached or not options.quick:
                    baseline.keep(retry.whole, stock[retry.whole])
        elif due := results.due_on_ours():
            step = _Step("again on our wheel", is_official=False, retry=number)
            for retry, new in steps.run(step, list(due)).items():
                results.update_ours(retry, due[retry], new)
        else:
            break
    return results.cases()


@dataclass(frozen=True)
class _Steps:
    harness: Harness
    wheel: BuiltWheel
    journal: Journal
    logs: Path

    def run(
        self,
        step: _Step,
        jobs: Sequence[TestJob],
        keep: Callable[[TestJob, TestResults], None] | None = None,
    ) -> dict[TestJob, TestResults]:
        """Return each job's results, in the order of `jobs`. `keep` gets each new one at once."""
        finished = {}
        for job in jobs:
            if (results := self.journal.read(step.name, job)) is not None:
                finished[job] = results
        if finished:
            files = console.count(len(finished), "test file")
            console.say(f"An interrupted run has finished {files} {step.title}.")

        def report(job: TestJob, results: TestResults) -> None:
            self.journal.write(step.name, job, results)
            if keep:
                keep(job, results)
            finished[job] = results
            console.say(f"  [{len(finished)}/{len(jobs)}] {job.file}: {_tally(results)}")

        if waiting := [job for job in jobs if job not in finished]:
            self._start(step, waiting, report)
        return {job: finished[job] for job in jobs}

    def _start(
        self, step: _Step, jobs: list[TestJob], report: Callable[[TestJob, TestResults], None]
    ) -> None:
        harness = self.harness
        if step.is_official:
            paths, version = harness.fetch_official_wheels(), harness.official.version
            logs = self.logs / "official"
        else:
            paths, version, logs = (
                self.wheel.checked_paths(),
                self.wheel.version,
                self.logs / "ours",
            )
        with (
            harness.install(paths, version) as venv,
            harness.start_runner(venv, {job.suite for job in jobs}, logs) as runner,
            console.progress(f"Running {console.count(len(jobs), 'test file')} {step.title}"),
        ):
            runner.run(jobs, report)


def _tally(results: TestResults) -> str:
    outcomes = Counter(result.outcome for result in results.values())
    counts = (f"{number} {outcome}" for outcome, number in outcomes.most_common())
    return ", ".join(counts) or "no test to run"


def _run_official_on_the_rest(
    steps: _Steps, jobs: Sequence[TestJob], ours: dict[TestJob, TestResults]
) -> dict[TestJob, TestResults]:
    """Run each file on the official wheel without the tests that passed on ours.

    Every file is still collected there, so a test that our wheel made vanish is run and noticed.
    """
    # Upstream's version of a test can excuse the patched one, so neither is left out alone.
    doubtful = {
        name
        for job, results in ours.items()
        for name, result in results.items()
        if job.suite != OWN and result.outcome != PASSED
    }
    reduced = {
        job: replace(job, without=tuple(name for name in ours[job] if name not in doubtful))
        for job in jobs
    }
    stock = steps.run(_OFFICIAL, list(reduced.values()))
    return {
        job: dict.fromkeys(rest.without, TestResult(NOT_RUN)) | stock[rest]
        for job, rest in reduced.items()
    }
