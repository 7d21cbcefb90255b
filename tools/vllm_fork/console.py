"""Messages and progress, all on stderr."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# GitHub's runners obey `::command` at the start of a line, and `##[command]` anywhere.
_WORKFLOW_COMMAND = re.compile(r"(?m)(^[^\S\n]*:(?=:)|##(?=\[))")
# After a colon, anything up to an @ may be a password. Unless it starts as a port, so may spaces.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s:\[]*:(?:(?!\d+\b)(?:[^\s@]+ +)*)?\S*|[^/\s]*)@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?\S*[^\s.,:;)'\"`]")


def printable(text: str) -> str:
    """Spell out whatever a terminal or a workflow's runner would obey instead of showing."""
    spelt = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return _WORKFLOW_COMMAND.sub(r"\1\\", spelt)


def redact(text: str) -> str:
    """Remove the credentials from any URL in `text`, and its query, where a token may be."""
    text = _CREDENTIALS.sub(lambda login: "...@" if "/" in login[0] else "", text)
    return _QUERY.sub(r"\1", text)


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 patch" or "2 patches"."""
    if number == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith("ch") else "s"
    return f"{number} {noun}{ending}"


def say(message: str) -> None:
    print(printable(redact(message)), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a step, and yield a function that takes the amount done since its last call.

    A terminal gets a bar. A log gets the title, and a line for each quarter of a known total.
    """
    say(title)
    if not sys.stderr.isatty():
        yield _quarters(total)
        return

    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task("", total=total)
        yield lambda amount: display.advance(task, amount)


def _quarters(total: int | None) -> Callable[[int], None]:
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        before, done = done, done + amount
        if total and done < total and 4 * done // total > 4 * before // total:
            say(f"  {100 * done // total}%")

    return advance
