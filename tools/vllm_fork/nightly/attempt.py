"""Rebase onto the newest release and test it.

The first half downloads, and may hold credentials. The second runs upstream's code, and needs none.
"""

import platform
from dataclasses import replace

from vllm_fork import console, markup, storage
from vllm_fork.build import version, wheel, wheel_info
from vllm_fork.errors import ForkError
from vllm_fork.gate import pipeline, prefetch, reports
from vllm_fork.gate.options import GateOptions
from vllm_fork.nightly import type_check
from vllm_fork.nightly.outcome import CONFLICT, FAILED, QUIET, READY, Attempt, NightlyOutcome
from vllm_fork.package_index import index_settings
from vllm_fork.package_index.concealment import conceal
from vllm_fork.patchset import edit_config
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import CONFIG, Fork
from vllm_fork.rebase import move, sequencer
from vllm_fork.rebase.report import markdown
from vllm_fork.rebase.transaction import Options
from vllm_fork.release import history, preconditions
from vllm_fork.sync import resolve_pin

_TESTS_LISTED = 30


def rebase_onto_newest(fork: Fork, branch: str) -> Attempt:
    """Rebase this checkout, build, and install what the gate needs. No code of upstream's runs."""
    preconditions.require_committed(fork, fork.load())
    pinned = fork.pin(VLLM)
    newest = resolve_pin.resolve(fork.root, pinned, None)
    night, built = NightlyOutcome(format=1, state=QUIET, release=newest.release), None
    if newest != pinned:
        carries, text = _check(fork, newest)
        night = replace(night, state=CONFLICT, report=text)
        if carries:
            rebase_and_renumber(fork, newest)
            # It counts as failed until it has passed.
            night = replace(night, state=FAILED, report=text + _parked(fork))
            try:
                built = _build_and_install(fork)
            except ForkError as error:
                night = _with_failure(night, error)
    return Attempt(1, replace(night, warning=_early_warning(fork, branch)), built)


def check_and_gate(fork: Fork, attempt: Attempt) -> NightlyOutcome:
    """Check types and run the gate, if there is a wheel. Return what the night has found."""
    night, patchset = attempt.outcome, fork.load()
    if attempt.wheel is None:
        return night
    built = wheel_info.read(fork.dist / attempt.wheel)
    built.require_from(patchset)
    try:
        types_passed, text = type_check.run(fork)
        night = replace(night, types_passed=types_passed, report=f"{night.report}\n{text}")
        verdict, _ = pipeline.gate(fork, patchset, built, GateOptions())
    except ForkError as error:
        return _with_failure(night, error)
    text = f"{night.report}\n{reports.summary(verdict, _TESTS_LISTED)}"
    night = replace(night, report=text, digest=version.digest(patchset))
    if verdict.passed and types_passed is not False:
        return replace(night, state=READY)
    return night


def rebase_and_renumber(fork: Fork, newest: Pin) -> None:
    """Rebase, and take the next release number if this one is spent."""
    if not move.rebase(fork, newest, Options(fix_imports=True)).is_complete:
        sequencer.abort(fork)
        raise ForkError(f"The series does not carry to {newest} here.")
    last = max((release.number for release in history.from_tags(fork)), default=0)
    if fork.config().number <= last:
        with fork.locked():
            file = fork.patchset / CONFIG
            storage.write(file, edit_config.with_release(file.read_bytes(), "number", last + 1))


def _check(fork: Fork, pin: Pin) -> tuple[bool, str]:
    report = move.rebase(fork, pin, Options(fix_imports=True), check=True)
    return report.is_complete, markdown.render(report)


def _parked(fork: Fork) -> str:
    """Return a reminder of the parked patches, which the nightly neither adds to nor tries."""
    series = fork.load().series
    names = [f"{name}/{patch.name}" for name in series for patch in series[name].parked]
    if not names:
        return ""
    return f"\nStill parked, and not in the wheel: {markup.text(', '.join(names))}.\n"


def _early_warning(fork: Fork, branch: str) -> str | None:
    try:
        carries, text = _check(fork, resolve_pin.resolve(fork.root, fork.pin(VLLM), branch))
    except ForkError as error:
        console.warn(f"there is no early warning tonight. {error.cause}")
        return None
    return "" if carries else text


def _build_and_install(fork: Fork) -> str:
    patchset = fork.load()
    built = wheel_info.read(wheel.build(patchset, fork.dist, platform.machine()))
    prefetch.prefetch(fork, patchset, built)
    return built.path.name


def _with_failure(night: NightlyOutcome, error: ForkError) -> NightlyOutcome:
    """What a new release breaks in the build or the gate is news, and not a crash."""
    message = conceal(f"{error.cause}\n{error.remedy}", index_settings.load())
    lines = markup.block(message.splitlines())
    text = "\n".join(["## The wheel could not be built and tested", "", *lines, ""])
    return replace(night, report=f"{text}\n{night.report}")
