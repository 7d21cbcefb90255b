"""How every command ends: a signal, an error or a closed pipe becomes a message and a status."""

import codecs
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import click

from vllm_fork import console
from vllm_fork.errors import ForkError

INTERNAL_ERROR = 70
"""`EX_SOFTWARE` of sysexits.h. Python's own 1 would read as "the answer is no"."""

_TRACEBACK = "VLLM_FORK_TRACEBACK"
_CLOSED_PIPE = 128 + signal.SIGPIPE
_OUTPUTS = (1, 2)


class _Interrupted(BaseException):
    """Unwinds like KeyboardInterrupt, for every signal that asks us to stop."""

    def __init__(self, number: int) -> None:
        self.number = number


class Group(click.Group):
    """Handles errors before click can, which exits with 1 on a closed pipe or an `EOFError`."""

    def make_context(self, *args: Any, **options: Any) -> click.Context:
        with _exit_on_error():
            return super().make_context(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _exit_on_error():
            return super().invoke(ctx)


def run(command: Callable[[], object]) -> NoReturn:
    """Run a click command, and exit."""
    _prepare_streams()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _interrupt)
    with _exit_on_error():
        try:
            command()
        finally:
            sys.stdout.flush()  # As Python exits, a failure of this could not be handled.
    sys.exit(0)


def _prepare_streams() -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # The shell closed it, as with `<&-`.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    codecs.register_error("vllm-fork", _encode_anyway)
    sys.stdout.reconfigure(errors="vllm-fork")  # type: ignore[union-attr]


def _encode_anyway(error: UnicodeError) -> tuple[str | bytes, int]:
    """Give a file name its own bytes back, and spell out what else the locale lacks."""
    assert isinstance(error, UnicodeEncodeError)
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)


def _interrupt(number: int, _frame: FrameType | None) -> NoReturn:
    raise _Interrupted(number)


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except (click.ClickException, click.exceptions.Exit):
        raise
    except _Interrupted as stop:
        _exit(128 + stop.number, "Interrupted. Nothing is left half-written.")
    except ForkError as error:
        _exit(error.status, f"error: {error.cause}\n{error.remedy}".strip())
    except OSError as error:
        if isinstance(error, BrokenPipeError) and _has_lost_a_reader():
            _exit(_CLOSED_PIPE, "")
        subject = f": {error.filename}" if error.filename else ""
        _exit(2, f"error: {error.strerror or error}{subject}.")
    except Exception as error:
        _exit(INTERNAL_ERROR, _describe_bug(error))


def _has_lost_a_reader() -> bool:
    """The pipe that broke may also be one to git, which is an error to report."""
    outputs = select.poll()
    for descriptor in _OUTPUTS:
        outputs.register(descriptor, 0)
    return bool(outputs.poll(0))


def _describe_bug(error: Exception) -> str:
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    package = Path(console.__file__).parent
    last = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    message = (
        f"error: vllm-fork failed unexpectedly, at {Path(last.filename).relative_to(package)}, "
        f"line {last.lineno}: {traceback.format_exception_only(error)[-1].strip()}\n"
        f"This is a bug. To report it, run the command again with {_TRACEBACK}=1."
    )
    if os.environ.get(_TRACEBACK):
        return "".join(traceback.format_exception(error)) + message
    return message


def _exit(status: int, message: str) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
    if message:
        with suppress(OSError):
            console.say(message)
    for descriptor in _OUTPUTS:  # Python would try again to write what could not be written.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    sys.exit(status)
