"""The sentences with which a rebase ends: what it has not tried, and the command that does."""

import shlex

from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import GATE, Fork
from vllm_fork.rebase.job import RebaseJob
from vllm_fork.rebase.plan import Plan


def start_command(job: RebaseJob) -> str:
    """Return the command that starts the rebase which a `--check` has tried."""
    words = ["vllm-fork", "rebase"]
    if job.series != VLLM:
        words += ["--series", job.series]
    if job.variant:
        return f"{shlex.join(words)} {job.variant.carry_options}"
    if job.target.git and job.target.git != job.source.git:
        words += ["--git", job.target.git]
    if job.source.git and not job.target.git:
        words.append("--archive")
    words += ["--to", job.target.rev or job.target.version or job.target.commit]
    options = {
        "--no-auto": not job.auto,
        "--no-verify": not job.verify,
        "--fix-imports": job.fix_imports,
        "--park": job.parks_stops,
    }
    return shlex.join([*words, *(option for option, is_given in options.items() if is_given)])


def after_complete(plan: Plan, fork: Fork, *, from_outside: bool) -> str:
    """Return the last line for a plan with no stop. `from_outside` names the fork in commands."""
    job = plan.job
    if job.variant:
        options = job.variant.carry_options
        return (
            f"The series carries for `vllm-fork build {options}`. That wheel is not built or "
            f"tested yet. Next: `vllm-fork gate {options}`."
        )
    if job.command == "rebase" and job.source == job.target:
        return f"The series is on {job.target} already."
    if plan.is_trial:
        return (
            f"The series carries to {job.target}. Nothing was changed, built or tested. "
            f"Next: `{start_command(job)}`."
        )

    done = f"The series is on {job.target}" if job.command == "rebase" else "The series is updated"
    if plan.overlay_problems or any(step.problems for step in plan.steps):
        done += ", with the problems above"
    program = f"vllm-fork -C {shlex.quote(str(fork.root))}" if from_outside else "vllm-fork"
    command = f"`{program} gate`, which builds the wheel and tests it"
    if not (fork.patchset / GATE).is_file():
        command = f"`{program} build` and try the wheel, since there is no {GATE}"
    return (
        f"{done}. Not tried yet: the build, the engine and the tests. "
        f"Next: read the report, run {command}, and commit."
    )
