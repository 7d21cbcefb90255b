"""Run the fork's own type check, which unlike the rebase's has vLLM's dependencies installed."""

from vllm_fork import console, markup, process
from vllm_fork.gate import settings
from vllm_fork.package_index import index_settings
from vllm_fork.package_index.concealment import conceal
from vllm_fork.patchset.fork import GATE, Fork
from vllm_fork.process import CommandFailed

_HEADING = "## The type check"
_LINES_SHOWN = 60


def run(fork: Fork) -> tuple[bool | None, str]:
    """Run the check. Return whether it passed, or None if the fork has none, and its report."""
    command = settings.load(fork.patchset).type_check
    if command is None:
        return None, f"{_HEADING}\n\nNone ran: patchset/{GATE} has no `type_check`.\n"
    try:
        with console.progress(f"Checking types: {command}"):
            # A checker reports on stdout and make on stderr, and the report needs both.
            process.run(["sh", "-c", f"exec 2>&1\n{command}"], cwd=fork.root)
    except CommandFailed as failure:
        output = conceal(failure.output, index_settings.load()).splitlines()[-_LINES_SHOWN:]
        lines = markup.block([f"$ {command}", *output])
        return False, "\n".join([_HEADING, "", "**It failed.**", "", *lines, ""])
    return True, f"{_HEADING}\n\nIt passed.\n"
