"""Rebase onto the newest release and test it. This runs upstream's code, and needs no token."""

import platform
from dataclasses import replace

from vllm_fork import console, markup, storage
from vllm_fork.build import version, wheel, wheel_info
from vllm_fork.errors import ForkError
from vllm_fork.gate import pipeline, reports
from vllm_fork.gate.options import GateOptions
from vllm_fork.nightly import type_check
from vllm_fork.nightly.outcome import CONFLICT, FAILED, QUIET, READY, NightlyOutcome
from vllm_fork.patchset import edit_config
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import CONFIG, Fork
from vllm_fork.rebase import markdown, report, sequencer
from vllm_fork.release import history, preconditions
from vllm_fork.sync import resolve_pin

_TESTS_LISTED = 30


def try_newest(fork: Fork, branch: str) -> NightlyOutcome:
    """Rebase this checkout onto the newest release, test it, and return what was found."""
    preconditions.require_committed(fork, fork.load())
    pinned = fork.pin(VLLM)
    newest = resolve_pin.resolve(fork.root, pinned, None)
    found = NightlyOutcome(format=1, state=QUIET, release=newest.release)
    if newest != pinned:
        carries, text = _check(fork, newest)
        found = replace(found, state=CONFLICT, report=text)
        if carries:
            rebase_and_renumber(fork, newest)
            found = _test(fork, found)
    try:
        carries, text = _check(fork, resolve_pin.resolve(fork.root, fork.pin(VLLM), branch))
    except ForkError as error:
        console.warn(f"there is no early warning tonight. {error.cause}")
        return replace(found, warning=None)
    return replace(found, warning="" if carries else text)


def rebase_and_renumber(fork: Fork, newest: Pin) -> None:
    """Rebase, and take the next release number if this one is spent."""
    if not sequencer.rebase(fork, newest, fix_imports=True).is_complete:
        sequencer.abort(fork)
        raise ForkError(f"The series does not carry to {newest} here.")
    last = max((release.number for release in history.from_tags(fork)), default=0)
    if fork.config().number <= last:
        with fork.locked():
            file = fork.patchset / CONFIG
            storage.write(file, edit_config.with_release(file.read_bytes(), "number", last + 1))


def _check(fork: Fork, pin: Pin) -> tuple[bool, str]:
    plan = sequencer.rebase(fork, pin, check=True, fix_imports=True)
    return plan.is_complete, markdown.render(report.of(plan))


def _test(fork: Fork, found: NightlyOutcome) -> NightlyOutcome:
    """Build, check types and gate. What a new release breaks there is news, and not a crash."""
    patchset = fork.load()
    try:
        made = wheel_info.read(wheel.build(patchset, fork.dist, platform.machine()))
        types_passed, text = type_check.run(fork)
        found = replace(found, types_passed=types_passed, report=f"{found.report}\n{text}")
        verdict, _ = pipeline.gate(fork, patchset, made, GateOptions())
    except ForkError as error:
        lines = markup.block(console.redact(f"{error.cause}\n{error.remedy}").splitlines())
        text = "\n".join(["## The wheel could not be built and tested", "", *lines, ""])
        return replace(found, state=FAILED, report=f"{text}\n{found.report}")
    text = f"{found.report}\n{reports.summary(verdict, _TESTS_LISTED)}"
    found = replace(found, report=text, digest=version.digest(patchset))
    if verdict.passed and found.types_passed is not False:
        return replace(found, state=READY)
    return replace(found, state=FAILED)
