"""The sentences with which a transaction ends: what it has not tried, and the command that does."""

import shlex

from vllm_fork.errors import CheckFailed
from vllm_fork.patchset.fork import GATE, Fork
from vllm_fork.rebase.picking import Outcome
from vllm_fork.rebase.report.records import Report


def after_complete(report: Report, fork: Fork, *, from_outside: bool) -> str:
    """Return the last line for a report with no stop. `from_outside` names the fork in commands."""
    transaction, target = report.transaction, report.transaction.target
    if transaction.variant:
        options = transaction.variant.carry_options
        caveat = "If a problem is reported above, the build needs --no-verify too.\n"
        return (
            f"{'' if transaction.options.verify else caveat}"
            f"The series carries for `vllm-fork build {options}`. That wheel is not built or "
            f"tested yet. Next: `vllm-fork gate {options}`."
        )
    if not (transaction.moves_pin or transaction.brings_patches):
        return f"The series is on {target} already."
    if report.start_command:
        subject = f"The series carries to {target}" if transaction.moves_pin else "Every patch fits"
        return f"{subject}. Nothing was changed, built or tested. Next: `{_start(report)}`."

    done = f"The series is on {target}" if transaction.moves_pin else "The series is updated"
    if any(map(_has_problems, report.parts)):
        done += ", with the problems above"
    program = f"vllm-fork -C {shlex.quote(str(fork.root))}" if from_outside else "vllm-fork"
    command = f"`{program} gate`, which builds the wheel and tests it"
    if not (fork.patchset / GATE).is_file():
        command = f"`{program} build` and try the wheel, since there is no {GATE}"
    return (
        f"{done}. Not tried yet: the build, the engine and the tests. "
        f"Next: read the report, run {command}, and commit."
    )


def after_stop(report: Report) -> CheckFailed:
    """Return the error that says where a person is needed."""
    report = next(part for part in report.parts if part.stops)
    transaction, target = report.transaction, report.transaction.target
    if report.start_command:
        cause = f"The series does not carry to {target} unaided."
        if transaction.brings_patches:
            cause = "Not every patch fits the series unaided."
        return CheckFailed(
            cause,
            f"Nothing was changed, built or tested. Next: `{_start(report)}`, "
            "which stops where you are needed.",
        )
    if patch := report.stopped_patch:
        accept = " If it is right as it is, add --no-verify." if patch.effect else ""
        others = "`--park` sets the patch aside, `--skip` drops it, and `--abort` gives up."
        if transaction.variant:
            others = "Only the resolution is kept, and the pin stays. `--abort` gives up."
        return CheckFailed(
            f"Stopped at {patch.name}. The patchset is not changed yet.",
            f"Fix it in work/{target.name}, `git add` the files, and run `vllm-fork rebase "
            f"--continue`.{accept}\n{others}",
        )
    unused = ""
    if any(patch.outcome is Outcome.PARKED for patch in report.patches):
        unused = " If it is code that only a parked patch calls, add --no-verify."
    return CheckFailed(
        f"The overlay does not hold on {target}. The patchset is not changed yet.",
        "Edit patchset/overlay and run `vllm-fork rebase --continue`; with --fix-imports, that "
        f"makes the mechanical fixes for you.{unused} `--abort` gives up.",
    )


def _has_problems(report: Report) -> bool:
    kept = [patch for patch in report.patches if not patch.outcome.drops]
    return bool(report.overlay.problems) or any(patch.problems for patch in kept)


def _start(report: Report) -> str:
    return f"{report.start_command}{' --park' if report.transaction.options.park_stops else ''}"
