"""The command line. Each command imports its stage when it runs, so that `--help` is instant."""

import gc
import os
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import NoReturn

import click

from vllm_fork import console
from vllm_fork.cli import (
    add,
    build,
    doctor,
    drop,
    edit,
    export,
    gate,
    init,
    nightly,
    rebase,
    release,
    run,
    status,
    sync,
)
from vllm_fork.errors import ForkError


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-C",
    "start",
    metavar="DIR",
    default=".",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Work on the fork at or above DIR.",
)
@click.version_option(package_name="vllm-fork")
@click.pass_context
def cli(context: click.Context, start: Path) -> None:
    """Keep a patch series on top of vLLM and build a drop-in wheel from it.

    Exit status: 0 done, 1 the answer is no, 2 bad input or environment.
    """
    context.obj = start


cli.add_command(add.add)
cli.add_command(build.build)
cli.add_command(doctor.doctor)
cli.add_command(drop.drop)
cli.add_command(edit.edit)
cli.add_command(export.export)
cli.add_command(gate.gate)
cli.add_command(init.init)
cli.add_command(nightly.nightly)
cli.add_command(rebase.rebase)
cli.add_command(release.release)
cli.add_command(run.run)
cli.add_command(status.status)
cli.add_command(sync.sync)


class _Interrupted(BaseException):
    """Unwinds like KeyboardInterrupt, for every signal that asks us to stop."""

    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, _frame: FrameType | None) -> NoReturn:
    raise _Interrupted(number)


def main() -> NoReturn:
    gc.set_threshold(100_000)  # Syntax trees are many small objects, with no cycles to find.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _interrupt)
    try:
        cli.main(prog_name="vllm-fork")
    except ForkError as error:
        _exit(error.status, f"error: {error.cause}\n{error.remedy}".strip())
    except OSError as error:
        subject = f": {os.fsdecode(error.filename)}" if error.filename else ""
        _exit(2, f"error: {error.strerror or error}{subject}.")
    except _Interrupted as stop:
        _exit(128 + stop.number, "Interrupted. Nothing is left half-written.")


def _exit(status: int, message: str) -> NoReturn:
    console.say(message)
    sys.exit(status)
