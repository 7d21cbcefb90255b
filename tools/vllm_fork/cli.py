"""The command line. Each command imports its stage when it runs, so that `--help` is instant."""

import json
import os
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

import click

from vllm_fork import console
from vllm_fork.errors import ForkError

if TYPE_CHECKING:
    from vllm_fork.patchset.fork import Fork, Patchset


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


@cli.command()
@click.option("--check", is_flag=True, help="Change nothing; exit 1 if anything disagrees.")
@click.option("--force", is_flag=True, help="Discard local changes in upstream/.")
@click.pass_obj
def sync(start: Path, check: bool, force: bool) -> None:
    """Make upstream/ and its gitlink match the pin."""
    from vllm_fork.sync import submodule

    if check:
        submodule.check(_fork(start))
        console.say("The submodule agrees with the pin.")
    else:
        console.say(f"upstream/ is at {submodule.sync(_fork(start), force)}.")


@cli.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_obj
def status(start: Path, as_json: bool) -> None:
    """Show the pins, the patches and any edit under way."""
    from vllm_fork.status import collect, render

    state = collect(_fork(start))
    print(json.dumps(state, indent=2) if as_json else render(state))


@cli.command()
@click.argument("series", default="vllm")
@click.pass_obj
def edit(start: Path, series: str) -> None:
    """Open a series as commits in work/SERIES (default: vllm)."""
    from vllm_fork.series import workspace

    opened = workspace.edit(_fork(start), series)
    console.say(f"Commit in {opened} with git, then run `vllm-fork export`.")
    print(opened.path)


@cli.command()
@click.argument("series", required=False)
@click.option("--check", is_flag=True, help="Change nothing; exit 1 if work is not exported.")
@click.option("--force", is_flag=True, help="Overwrite patches that changed since `edit`.")
@click.pass_obj
def export(start: Path, series: str | None, check: bool, force: bool) -> None:
    """Write the commits in work/ back as patches (default: every open series)."""
    from vllm_fork.series.export import export

    if changes := export(_fork(start), series, check=check, force=force):
        print(console.printable("\n".join(changes)))
    else:
        console.say("Nothing to export.")


@cli.command()
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Where to put the wheel.  [default: the fork's dist/]",
)
@click.option(
    "--arch", type=click.Choice(["x86_64", "aarch64"]), default="x86_64", show_default=True
)
@click.pass_obj
def build(start: Path, out: Path | None, arch: str) -> None:
    """Build the wheel and print its path."""
    from vllm_fork.build import wheel

    fork, patchset = _buildable(start)
    print(wheel.build(patchset, out or fork.root / "dist", arch))


@cli.command(context_settings={"allow_interspersed_args": False})
@click.option("--stock", is_flag=True, help="Use the official wheel instead of ours.")
@click.option(
    "--with", "extras", metavar="REQUIREMENT", multiple=True, help="Also install this. Repeatable."
)
@click.argument("command", nargs=-1, required=True)
@click.pass_obj
def run(start: Path, stock: bool, extras: tuple[str, ...], command: tuple[str, ...]) -> None:
    """Run COMMAND in a cached environment that holds the wheel.

    It runs on the GPU if there is one, and otherwise on the CPU testbed.
    """
    from vllm_fork.run import launch

    launch.launch(_buildable(start, warn=not stock)[1], command, stock=stock, extras=extras)


def _fork(start: Path) -> "Fork":
    from vllm_fork.patchset.fork import Fork

    return Fork.find(start)


def _buildable(start: Path, warn: bool = True) -> tuple["Fork", "Patchset"]:
    from vllm_fork.patchset.config import VLLM
    from vllm_fork.patchset.fork import Fork
    from vllm_fork.series import workspace
    from vllm_fork.sync import submodule

    fork = Fork.find_or_bundled(start)
    patchset = fork.load()
    if warn and fork.patchset.parent == fork.root:
        workspace.warn_of_unexported(fork, patchset)
        submodule.warn_if_stale(fork, patchset.config.pins[VLLM])
    return fork, patchset


class _Interrupted(BaseException):
    """Unwinds like KeyboardInterrupt, for every signal that asks us to stop."""

    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, _frame: FrameType | None) -> NoReturn:
    raise _Interrupted(number)


def main() -> NoReturn:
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
