"""The gate from start to end: choose, run on both wheels, retry, and record."""

import platform
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from msgspec import UNSET

from vllm_fork import console, machine, records, storage
from vllm_fork.build import official
from vllm_fork.build.wheel_info import BuiltWheel
from vllm_fork.errors import ForkError
from vllm_fork.gate import (
    comparison,
    execution,
    isolation,
    reports,
    selection,
    settings,
    variant_settings,
    verdict,
)
from vllm_fork.gate.comparison import Case, Status
from vllm_fork.gate.harness import Harness
from vllm_fork.gate.options import GateOptions
from vllm_fork.gate.selection import Selection
from vllm_fork.gate.settings import GateSettings
from vllm_fork.gate.verdict import NotableTest, Verdict
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Fork, Patchset
from vllm_fork.patchset.variant import WheelId
from vllm_fork.run import cpu_kernels, launch, testbed
from vllm_fork.series import stack
from vllm_fork.sync import store
from vllm_fork.text import encode


def make_harness(fork: Fork, patchset: Patchset, options: GateOptions) -> Harness:
    """Apply the series, look at the hardware, and return what the tests will run in."""
    pin = patchset.config.pins[VLLM]
    rules = settings.load(fork.patchset)
    if options.no_own:
        rules = replace(rules, own=())
    gpus = launch.detect_gpus()
    workers = options.workers or (1 if gpus else machine.jobs(gibibytes_each=7))
    applied = stack.apply(store.ensure(pin), pin, patchset.series[VLLM])
    stock = official.base_artifact(patchset.config, platform.machine())
    if variant := patchset.config.variant:
        rules = variant_settings.adapt(rules, fork, variant, applied)
    if options.short:
        standing = tuple(entry for entry in rules.standing if entry not in rules.long)
        rules = replace(rules, standing=standing, related=0, excluded=rules.excluded | rules.long)
    packages = [official.resolve_artifact(p, platform.machine()) for p in patchset.patched_packages]
    return Harness(
        fork.root, applied, rules, gpus, stock, packages, workers, not options.unconfined
    )


def choose_tests(harness: Harness) -> Selection:
    """Return the test files to run on the harness's series and hardware."""
    return selection.choose(harness.applied, harness.settings, harness.root, bool(harness.gpus))


def install(fork: Fork, patchset: Patchset, wheel: BuiltWheel) -> Path:
    """Install, fetch and compile all that is needed to test `wheel`. Return the environment."""
    _require_its_own(patchset, wheel)
    harness = make_harness(fork, patchset, GateOptions())
    with harness.install(wheel.checked_paths(), wheel.version) as venv:
        if not harness.gpus:
            cpu_kernels.ensure_library(venv, harness.applied.pin)
        return venv.path


def gate(
    fork: Fork, patchset: Patchset, wheel: BuiltWheel, options: GateOptions
) -> tuple[Verdict, Path]:
    """Run the gate, and return the verdict and its folder.

    An unfinished run leaves no verdict, and the next one goes on from it.
    """
    _require_its_own(patchset, wheel)
    harness = make_harness(fork, patchset, options)
    chosen = choose_tests(harness)
    isolation.require(harness.is_confined)
    if not harness.gpus:
        console.say(testbed.BANNER)
    sha256 = storage.sha256_of(wheel.path)
    whole = verdict.folder(wheel.path.parent, sha256, bool(harness.gpus), partial=False)
    partial = verdict.folder(wheel.path.parent, sha256, bool(harness.gpus), partial=True)
    folder = partial if options.partial else whole
    with storage.locked(whole):
        if folder != partial:
            storage.remove(partial)  # Any new run supersedes it.
        is_unfinished = not (folder / verdict.VERDICT).exists()
        if options.afresh or not is_unfinished:
            storage.remove(folder)
        every = execution.run(harness, chosen, wheel, folder, options)
        found = _judge(every, chosen, harness, WheelId(wheel.path.name, sha256), options)
        found = replace(found, variant=wheel.variant or UNSET)
        storage.write(folder / verdict.JUNIT, reports.junit(every, found))
        storage.write(folder / verdict.SUMMARY, encode(reports.summary(found)))
        records.write(folder / verdict.VERDICT, found, indent=2)
        storage.remove(folder / verdict.JOURNAL)
    return found, folder


def _require_its_own(patchset: Patchset, wheel: BuiltWheel) -> None:
    """A variant must meet the tests and the official wheel of its own release, and no others."""
    if str(wheel.variant) != str(patchset.config.variant):
        raise ForkError(
            f"{wheel.path.name} was built with {wheel.variant or 'no options'}, and not with "
            f"{patchset.config.variant or 'none'}.",
            "Name the wheel alone: the gate reads its options from it.",
        )
    wheel.require_from(patchset)


def _judge(
    every: list[Case], chosen: Selection, harness: Harness, wheel: WheelId, options: GateOptions
) -> Verdict:
    objections = list(comparison.objections(every, chosen, harness.settings, options.quick))
    return Verdict(
        format=1,
        passed=not objections,
        objections=objections,
        wheel=wheel,
        official_wheel=verdict.Checksum(harness.official.sha256),
        hardware=harness.hardware,
        settings=harness.settings.digest,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        passed_on_both=len(comparison.passing_on_both(every)),
        counts={
            suite: dict(Counter(case.status for case in every if case.job.suite == suite))
            for suite in sorted({case.job.suite for case in every})
        },
        files=chosen.reasons,
        unreached=comparison.unreached(every, chosen),
        excluded=harness.settings.excluded,
        tests=[_describe(case, harness.settings) for case in every if case.status.is_notable],
        partial=options.partial,
        architecture=platform.machine(),
    )


def _describe(case: Case, rules: GateSettings) -> NotableTest:
    message = case.ours.message
    if case.status is Status.INTENDED:
        reasons = rules.differences.items()
        message = next(why for entry, why in reasons if settings.covers(entry, case.name))
    stock = case.stock.outcome if case.stock else None
    test = NotableTest(case.job.suite, case.name, case.status, stock, case.ours.outcome, message)
    if case.stock and case.status is Status.FAILS_DIFFERENTLY:
        return replace(test, stock_message=case.stock.message)
    return test
