"""The gate from start to end: choose, run on both wheels, retry, and record."""

import json
import platform
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_fork import console, git, storage
from vllm_fork.build import official
from vllm_fork.build.built import Built
from vllm_fork.gate import comparison, isolation, reports, selection, settings, verdict
from vllm_fork.gate.baseline import Baseline
from vllm_fork.gate.comparison import Case
from vllm_fork.gate.rig import Rig
from vllm_fork.gate.runner import OWN, PASSED, PATCHED, UPSTREAM, Job, Results, Runner
from vllm_fork.gate.selection import Selection
from vllm_fork.gate.verdict import Verdict
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Fork, Patchset
from vllm_fork.run import launch, testbed
from vllm_fork.series import stack
from vllm_fork.sync import store


def prepare(fork: Fork, patchset: Patchset) -> tuple[Rig, Selection]:
    pin, rules, gpus = patchset.config.pins[VLLM], settings.load(fork.patchset), launch.hardware()
    applied = stack.apply(store.holding(pin), pin, patchset.series[VLLM])
    rig = Rig(fork.root, applied, rules, gpus, official.artifact(pin, platform.machine()))
    return rig, selection.choose(applied, rules, fork.root, bool(gpus))


def gate(fork: Fork, patchset: Patchset, wheel: Built, afresh: bool) -> tuple[Verdict, Path]:
    """Returns the verdict and its folder. A run that does not end leaves no verdict."""
    wheel.require_from(patchset)
    rig, chosen = prepare(fork, patchset)
    isolation.command()
    if not rig.gpus:
        console.say(testbed.BANNER)
    sha256 = storage.sha256_of(wheel.path)
    folder = verdict.folder(wheel.path.parent, sha256, bool(rig.gpus))
    with storage.locked(folder):
        storage.remove(folder)
        every = _run(rig, chosen, wheel, folder / "logs", afresh)
        subject = {
            "wheel": {"name": wheel.path.name, "sha256": sha256},
            "official_wheel": {"sha256": rig.official.sha256},
            "hardware": rig.hardware,
        }
        found = verdict.of(every, chosen, rig.settings, subject)
        storage.write(folder / verdict.JUNIT, reports.junit(every, found))
        storage.write(folder / verdict.SUMMARY, git.encode(reports.summary(found)))
        storage.write(folder / verdict.VERDICT, json.dumps(found, indent=2).encode())
    return found, folder


def _run(rig: Rig, chosen: Selection, wheel: Built, logs: Path, afresh: bool) -> list[Case]:
    shared = [Job(UPSTREAM, file) for file in chosen.upstream]
    shared += [Job(PATCHED, file) for file in chosen.patched]
    with rig.installed(wheel.path, wheel.version) as venv:
        baseline = Baseline(rig.conditions(venv), rig.trees)
    stock = {job: kept for job in shared if not afresh and (kept := baseline.get(job)) is not None}
    if missing := [job for job in shared if job not in stock]:
        with (
            rig.installed(rig.official.path(), rig.official.version) as venv,
            rig.runner(venv, {job.suite for job in missing}, logs / "official") as runner,
        ):
            stock |= _each(runner, missing, "on the official wheel", baseline.keep)

    jobs = [Job(OWN, file) for file in chosen.own] + shared
    with (
        rig.installed(wheel.path, wheel.version) as venv,
        rig.runner(venv, {job.suite for job in jobs}, logs / "ours") as runner,
    ):
        ours, flaky = _each(runner, jobs, "on our wheel"), set[tuple[Job, str]]()
        for attempt in range(rig.settings.retries):
            failing = defaultdict(list)
            for case in comparison.cases(stock, ours, flaky, rig.settings.differences):
                if case.standing.fails:
                    failing[case.job].append(case.name)
            again = {
                Job(job.suite, job.file, None if job.file in names else tuple(names)): job
                for job, names in failing.items()
            }
            for retry, results in _each(runner, list(again), f"again ({attempt + 1})").items():
                _take_passes(again[retry], failing[again[retry]], results, ours, flaky)
    return list(comparison.cases(stock, ours, flaky, rig.settings.differences))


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
    keep: Callable[[Job, Results], None] = lambda job, results: None,
) -> dict[Job, Results]:
    found: dict[Job, Results] = {job: {} for job in jobs}
    if jobs:
        heading = f"Running {console.count(len(jobs), 'test file')} {title}"
        with console.progress(heading, len(jobs)) as advance:

            def report(job: Job, results: Results) -> None:
                found[job] = results
                keep(job, results)
                advance(1)

            runner.run(jobs, report)
    return found
