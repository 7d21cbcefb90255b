"""What to tell the user of a script's run: its failure, its limits and its blocked writes."""

import re
from pathlib import Path

from vllm_fork import console
from vllm_fork.confinement.job import MAX_OUTPUT_BYTES, Limit, Outcome
from vllm_fork.errors import ForkError, itemize
from vllm_fork.intake.script_redirects import package_of
from vllm_fork.patchset.config import VLLM

_SHOWN_LINES = 60
FINDING_VLLM = (
    "It runs in the scratch site-packages unless --cwd names a folder, with an empty home and "
    "only vLLM, the packages whose folders it names, and those of --package and --with. In its "
    "arguments, {vllm} and {site-packages} stand for the scratch folders."
)
_POINTING = (
    "Point it at the scratch install: pass it `-- {vllm}` or `-- {site-packages}`, or have it use "
    "$VIRTUAL_ENV or the `python` on its PATH. For other files it has $TMPDIR and $HOME."
)


def require_success(name: str, outcome: Outcome, seconds: int) -> None:
    """Raise unless the script has done all that it meant to do to vLLM."""
    output = quote(outcome)
    if outcome.exceeded is Limit.TIME:
        raise ForkError(
            f"{name} was stopped at the limit of {console.count(seconds, 'second')}.{output}",
            "Nothing was added. If it needs longer, raise --timeout.",
        )
    if outcome.exceeded is Limit.OUTPUT:
        raise ForkError(
            f"{name} was stopped at the limit of {MAX_OUTPUT_BYTES >> 20} MiB of output.{output}",
            "Nothing was added. Make it print less.",
        )
    blocked = f"{name} was kept from changing these, outside its scratch install:"
    blocked += itemize(outcome.blocked)
    if outcome.blocked and (outcome.status or any(map(_may_be_code, outcome.blocked))):
        raise ForkError(
            f"{blocked}\n{output.lstrip()}",
            f"Nothing was added, and those are as they were. {_POINTING}{_advise_with(outcome)}",
        )
    if outcome.status:
        raise ForkError(f"{name} failed.{output}", f"Nothing was added. {_advise(outcome)}")
    if outcome.blocked:
        console.warn(f"{blocked}\n{_POINTING}")
    if outcome.left_running:
        console.warn(
            f"{name} left these running, so they were killed:{itemize(outcome.left_running)}"
        )


def quote(outcome: Outcome) -> str:
    """Return a sentence, with a space before it, that shows what the script printed."""
    lines = [line.rstrip() for line in outcome.output.splitlines()]
    if not lines:
        return " It printed nothing."
    which = "Its output" if len(lines) <= _SHOWN_LINES else "The end of its output"
    return f" {which}:" + "".join(f"\n  {line}" for line in lines[-_SHOWN_LINES:])


def _may_be_code(path: str) -> bool:
    """Without such a write the patch may lack a part, which is not so for a log or a marker."""
    file = Path(path)
    return bool(package_of(file)) or VLLM in file.parts or file.suffix in (".py", ".patch", ".diff")


def _advise_with(outcome: Outcome) -> str:
    packages = filter(None, (package_of(Path(path)) for path in outcome.blocked))
    others = sorted({package.name for package in packages if package.is_dir()} - {VLLM})
    return (
        f" The scratch install has {others[0]} only if --package or --with names it."
        if others
        else ""
    )


def _advise(outcome: Outcome) -> str:
    if missing := re.findall(r"No module named '?(?!vllm\b)(\w+)", outcome.output):
        return (
            f"It needs {missing[-1]}. Name its package with --with, or use --with vllm for all of "
            "vLLM's dependencies."
        )
    if "Permission denied" in outcome.output:  # Some machines cannot list the blocked writes.
        return f"It can write only to its scratch folders. {_POINTING}"
    return FINDING_VLLM
