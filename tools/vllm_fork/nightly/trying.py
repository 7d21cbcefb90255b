"""Rebase onto the newest release, build and gate. This runs upstream's code, and needs no token."""

import platform
from dataclasses import replace

from vllm_fork import console, markup, storage
from vllm_fork.build import built, version, wheel
from vllm_fork.errors import ForkError
from vllm_fork.gate import operation as gating
from vllm_fork.gate import reports
from vllm_fork.gate.options import Options
from vllm_fork.git import Repository
from vllm_fork.nightly.outcome import CONFLICT, FAILED, QUIET, READY, Outcome
from vllm_fork.patchset import pinning
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import CONFIG, Fork
from vllm_fork.rebase import markdown, operation, report
from vllm_fork.release import ledger, readiness
from vllm_fork.sync import target

_TESTS_LISTED = 30


def attempt(fork: Fork, branch: str) -> Outcome:
    repository, _ = readiness.committed(fork, fork.load())
    pinned = fork.pin(VLLM)
    newest = target.resolve(fork.root, pinned, None)
    found = Outcome(format=1, state=QUIET, release=newest.release)
    if newest != pinned:
        carries, text = _check(fork, newest)
        found = replace(found, state=CONFLICT, report=text)
        if carries:
            move(fork, repository, newest)
            found = _gated(fork, found)
    try:
        carries, text = _check(fork, target.resolve(fork.root, fork.pin(VLLM), branch))
    except ForkError as error:
        console.warn(f"there is no early warning tonight. {error.cause}")
        return replace(found, warning=None)
    return replace(found, warning="" if carries else text)


def move(fork: Fork, repository: Repository, newest: Pin) -> None:
    """Rebase, and take the next release number if this one is spent."""
    if not operation.rebase(fork, newest, fix_imports=True).is_complete:
        operation.abort(fork)
        raise ForkError(f"The series does not carry to {newest} here.")
    last = max((release.number for release in ledger.tagged(repository)), default=0)
    if fork.config().number <= last:
        with fork.locked():
            file = fork.patchset / CONFIG
            storage.write(file, pinning.with_release(file.read_bytes(), "number", last + 1))


def _check(fork: Fork, pin: Pin) -> tuple[bool, str]:
    plan = operation.rebase(fork, pin, check=True, fix_imports=True)
    return plan.is_complete, markdown.render(report.of(plan))


def _gated(fork: Fork, found: Outcome) -> Outcome:
    """What a new release breaks in the build or the testbed is news too, and not a crash."""
    patchset = fork.load()
    try:
        made = built.read(wheel.build(patchset, fork.dist, platform.machine()))
        verdict, _ = gating.gate(fork, patchset, made, Options())
    except ForkError as error:
        lines = markup.block(console.redact(f"{error.cause}\n{error.remedy}").splitlines())
        text = "\n".join(["## The wheel could not be built and tested", "", *lines, ""])
        return replace(found, state=FAILED, report=f"{text}\n{found.report}")
    text = f"{found.report}\n{reports.summary(verdict, _TESTS_LISTED)}"
    found = replace(found, report=text, digest=version.digest(patchset))
    return replace(found, state=READY if verdict.passed else FAILED)
