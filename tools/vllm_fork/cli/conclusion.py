"""How `rebase`, `add`, `unpark` and `init` end: the report, and what to do next."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_fork import console
from vllm_fork.errors import CheckFailed

if TYPE_CHECKING:
    from vllm_fork.patchset.fork import Fork
    from vllm_fork.rebase.plan import Plan


def conclude(
    fork: "Fork", plan: "Plan", as_json: bool, markdown: str | None, *, from_outside: bool = False
) -> None:
    """Print the report, and say what to do next."""
    from vllm_fork.rebase import markdown as as_markdown
    from vllm_fork.rebase import next_steps, report, terminal

    document, job = report.of(plan), plan.job
    if as_json:
        print(json.dumps(document, indent=2))
    elif markdown == "-":
        print(as_markdown.render(document), end="")
    else:
        print(terminal.render(document))
    if markdown and markdown != "-":
        Path(markdown).write_text(as_markdown.render(document), encoding="utf-8")

    if plan.is_complete:
        if job.command == "add" and not job.parked and all(s.outcome.drops for s in plan.steps):
            raise CheckFailed("Nothing was added.")
        if job.variant and not job.verify:
            console.say("If a problem is reported above, the build needs --no-verify too.")
        console.say(next_steps.after_complete(plan, fork, from_outside=from_outside))
    elif plan.is_trial:
        raise CheckFailed(
            f"The series does not carry to {job.target} unaided.",
            f"Nothing was changed, built or tested. Next: `{next_steps.start_command(job)}`, "
            "which stops where you are needed.",
        )
    elif step := plan.stopped_step:
        accept = "" if step.conflicts else " If it is right as it is, add --no-verify."
        others = "`--park` sets the patch aside, `--skip` drops it, and `--abort` gives up."
        if job.variant:
            others = "Only the resolution is kept, and the pin stays. `--abort` gives up."
        raise CheckFailed(
            f"Stopped at {step.patch.name}. The patchset is not changed yet.",
            f"Fix it in work/{job.series}, `git add` the files, and run `vllm-fork rebase "
            f"--continue`.{accept}\n{others}",
        )
    else:
        unused = ""
        if any(patch["outcome"] == "parked" for patch in document["patches"]):
            unused = " If it is code that only a parked patch calls, add --no-verify."
        raise CheckFailed(
            f"The overlay does not hold on {job.target}. The patchset is not changed yet.",
            "Edit patchset/overlay and run `vllm-fork rebase --continue`; with --fix-imports, that "
            f"makes the mechanical fixes for you.{unused} `--abort` gives up.",
        )
