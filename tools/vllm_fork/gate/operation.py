"""The gate from start to end: choose, run on both wheels, retry, and record."""

import itertools
import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from vllm_fork import console, machine, records, storage
from vllm_fork.build import official
from vllm_fork.build.built import Built
from vllm_fork.build.manifest import WheelId
from vllm_fork.gate import comparison, isolation, reports, selection, settings, verdict
from vllm_fork.gate.baseline import Baseline
from vllm_fork.gate.comparison import Case, Standing
from vllm_fork.gate.options import Options
from vllm_fork.gate.rig import Rig
from vllm_fork.gate.runner import (
    NOT_RUN,
    OWN,
    PASSED,
    PATCHED,
    UPSTREAM,
    Job,
    Result,
    Results,
    Runner,
)
from vllm_fork.gate.selection import Selection
from vllm_fork.gate.settings import Settings
from vllm_fork.gate.verdict import NotableTest, Verdict
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Fork, Patchset
from vllm_fork.run import launch, testbed
from vllm_fork.series import stack
from vllm_fork.sync import store
from vllm_fork.text import encode


def prepare(fork: Fork, patchset: Patchset, options: Options) -> tuple[Rig, Selection]:
    pin, rules, gpus = patchset.config.pins[VLLM], settings.load(fork.patchset), launch.hardware()
    if options.no_own:
        rules = replace(rules, own=())
    workers = options.workers or (1 if gpus else machine.jobs(gibibytes_each=7))
    applied = stack.apply(store.holding(pin), pin, patchset.series[VLLM])
    rig = Rig(fork.root, applied, rules, gpus, official.artifact(pin, platform.machine()), workers)
    return rig, selection.choose(applied, rules, fork.root, bool(gpus))


def install(fork: Fork, patchset: Patchset, wheel: Built) -> Path:
    """Install and fetch all that the gate needs to test `wheel`, and return the environment."""
    wheel.require_from(patchset)
    rig, _ = prepare(fork, patchset, Options(no_own=True))
    with rig.installed(wheel.path, wheel.version) as venv:
        launch.variables(venv, rig.applied.pin, bool(rig.gpus), {})  # Compiles for the testbed.
        return venv.path


def gate(fork: Fork, patchset: Patchset, wheel: Built, options: Options) -> tuple[Verdict, Path]:
    """Run the gate, and return the verdict and its folder. An unfinished run leaves no verdict."""
    wheel.require_from(patchset)
    rig, chosen = prepare(fork, patchset, options)
    isolation.command()
    if not rig.gpus:
        console.say(testbed.BANNER)
    sha256 = storage.sha256_of(wheel.path)
    whole = verdict.folder(wheel.path.parent, sha256, bool(rig.gpus), partial=False)
    partial = verdict.folder(wheel.path.parent, sha256, bool(rig.gpus), partial=True)
    folder = partial if options.partial else whole
    with storage.locked(whole):
        storage.remove(partial)  # Any new run supersedes it.
        storage.remove(folder)
        every = _run(rig, chosen, wheel, folder / "logs", options)
        found = _judge(every, chosen, rig, WheelId(wheel.path.name, sha256), options)
        storage.write(folder / verdict.JUNIT, reports.junit(every, found))
        storage.write(folder / verdict.SUMMARY, encode(reports.summary(found)))
        records.write(folder / verdict.VERDICT, found, indent=2)
    return found, folder


def _judge(
    every: list[Case], chosen: Selection, rig: Rig, wheel: WheelId, options: Options
) -> Verdict:
    objections = list(comparison.objections(every, chosen, rig.settings, options.quick))
    return Verdict(
        format=1,
        passed=not objections,
        objections=objections,
        wheel=wheel,
        official_wheel=verdict.Checksum(rig.official.sha256),
        hardware=rig.hardware,
        settings=rig.settings.digest,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        passed_on_both=len(comparison.passing_on_both(every)),
        counts={
            suite: dict(Counter(case.standing for case in every if case.job.suite == suite))
            for suite in sorted({case.job.suite for case in every})
        },
        files=chosen.reasons,
        unreached=comparison.unreached(every, chosen),
        excluded=rig.settings.excluded,
        tests=[_describe(case, rig.settings) for case in every if case.standing.is_notable],
        partial=options.partial,
    )


def _describe(case: Case, rules: Settings) -> NotableTest:
    message = case.ours.message
    if case.standing is Standing.INTENDED:
        reasons = rules.differences.items()
        message = next(why for entry, why in reasons if settings.covers(entry, case.name))
    stock = case.stock.outcome if case.stock else None
    return NotableTest(case.job.suite, case.name, case.standing, stock, case.ours.outcome, message)


def _run(rig: Rig, chosen: Selection, wheel: Built, logs: Path, options: Options) -> list[Case]:
    shared = [Job(UPSTREAM, file) for file in chosen.upstream]
    shared += [Job(PATCHED, file) for file in chosen.patched]
    jobs = [Job(OWN, file) for file in chosen.own] + shared

    @contextmanager
    def on_ours(jobs: Iterable[Job]) -> Iterator[Runner]:
        with (
            rig.installed(wheel.path, wheel.version) as venv,
            rig.runner(venv, {job.suite for job in jobs}, logs / "ours") as runner,
        ):
            yield runner

    with rig.installed(wheel.path, wheel.version) as venv:
        baseline = Baseline(rig.conditions(venv), rig.trees)
    stock = {} if options.afresh else baseline.cached(shared)
    missing = [job for job in shared if job not in stock]
    if not options.quick:
        stock |= _run_official(rig, missing, logs, baseline.keep)
    with on_ours(jobs) as runner:
        ours = _each(runner, jobs, "on our wheel")
    if options.quick:
        stock |= _run_official_on_the_rest(rig, missing, ours, logs)

    flaky = set[tuple[Job, str]]()
    for attempt in itertools.count(1):
        cases = list(comparison.cases(stock, ours, flaky, rig.settings.differences))
        failing = _to_retry(cases, rig.settings, attempt)
        if not failing:
            break
        again = {
            Job(job.suite, job.file, None if job.file in names else tuple(names)): job
            for job, names in failing.items()
        }
        with on_ours(again) as runner:
            for retry, results in _each(runner, list(again), f"again ({attempt})").items():
                _take_passes(again[retry], failing[again[retry]], results, ours, flaky)
    return cases


def _run_official(
    rig: Rig, jobs: Sequence[Job], logs: Path, keep: Callable[[Job, Results], None] | None = None
) -> dict[Job, Results]:
    if not jobs:
        return {}
    with (
        rig.installed(rig.official.path(), rig.official.version) as venv,
        rig.runner(venv, {job.suite for job in jobs}, logs / "official") as runner,
    ):
        return _each(runner, jobs, "on the official wheel", keep)


def _run_official_on_the_rest(
    rig: Rig, jobs: Sequence[Job], ours: dict[Job, Results], logs: Path
) -> dict[Job, Results]:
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
    found = _run_official(rig, list(reduced.values()), logs)
    return {
        job: dict.fromkeys(rest.without, Result(NOT_RUN)) | found[rest]
        for job, rest in reduced.items()
    }


def _to_retry(cases: list[Case], rules: Settings, attempt: int) -> dict[Job, list[str]]:
    """Return the tests that fail the gate and have a retry left, by file."""
    failing = defaultdict(list)
    for case in cases:
        retries = rules.own_retries if case.job.suite == OWN else rules.retries
        if case.standing.fails and attempt <= retries:
            failing[case.job].append(case.name)
    return failing


def _take_passes(
    job: Job, names: list[str], new: Results, ours: dict[Job, Results], flaky: set[tuple[Job, str]]
) -> None:
    """If the file as a whole had failed, its tests have now run for the first time."""
    if job.file in names and job.file not in new:
        del ours[job][job.file]
        names = [*names, *(new.keys() - ours[job].keys())]
    for name in set(names) & new.keys():
        if new[name].outcome == PASSED:
            flaky.add((job, name))
        if new[name].outcome == PASSED or name not in ours[job]:
            ours[job][name] = new[name]


def _each(
    runner: Runner,
    jobs: Sequence[Job],
    title: str,
    keep: Callable[[Job, Results], None] | None = None,
) -> dict[Job, Results]:
    found: dict[Job, Results] = {job: {} for job in jobs}
    if jobs:
        heading = f"Running {console.count(len(jobs), 'test file')} {title}"
        with console.progress(heading, len(jobs)) as advance:

            def report(job: Job, results: Results) -> None:
                found[job] = results
                if keep:
                    keep(job, results)
                advance(1)

            runner.run(jobs, report)
    return found
