"""How `rebase`, `add`, `unpark` and `init` end: the report, and what to do next."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_fork import console
from vllm_fork.errors import CheckFailed

if TYPE_CHECKING:
    from vllm_fork.patchset.fork import Fork
    from vllm_fork.rebase.report.records import Report


def conclude(
    fork: "Fork",
    report: "Report",
    as_json: bool,
    markdown: str | None,
    *,
    from_outside: bool = False,
) -> None:
    """Print the report, and say what to do next."""
    from vllm_fork.rebase.report import markdown as as_markdown
    from vllm_fork.rebase.report import next_steps, records, terminal

    if as_json:
        print(json.dumps(records.as_json(report), indent=2))
    elif markdown == "-":
        print(as_markdown.render(report), end="")
    else:
        print(terminal.render(report))
    if markdown and markdown != "-":
        Path(markdown).write_text(as_markdown.render(report), encoding="utf-8")

    if not report.is_complete:
        raise next_steps.after_stop(report)
    if report.adds_nothing:
        raise CheckFailed(
            "Nothing would be added." if report.start_command else "Nothing was added."
        )
    console.say(next_steps.after_complete(report, fork, from_outside=from_outside))
