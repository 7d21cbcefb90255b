"""`vllm-fork run`."""

from pathlib import Path

import click

from vllm_fork.cli import forks


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--stock", is_flag=True, help="Use the official wheel instead of ours.")
@click.option(
    "--with", "extras", metavar="REQUIREMENT", multiple=True, help="Also install this. Repeatable."
)
@click.option(
    "--wheel",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="Use this wheel of ours, such as one built from source.",
)
@click.argument("command", nargs=-1, required=True)
@click.pass_obj
def run(
    start: Path, stock: bool, extras: tuple[str, ...], wheel: Path | None, command: tuple[str, ...]
) -> None:
    """Run COMMAND in a cached environment that holds the wheel.

    It runs on the GPU if there is one, and otherwise on the CPU testbed.
    """
    from vllm_fork.run import launch

    if stock and wheel:
        raise click.UsageError("Give either --stock or --wheel.")
    patchset = forks.load_for_build(start, warn=not (stock or wheel))[1]
    launch.launch(patchset, command, stock=stock, given=wheel, extras=extras)
