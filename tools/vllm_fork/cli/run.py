"""`vllm-fork run`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vllm_fork.cli import forks, parameters

if TYPE_CHECKING:
    from vllm_fork.patchset.variant import Request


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
@parameters.variant_options
@click.argument("command", nargs=-1, required=True)
@click.pass_obj
def run(
    start: Path,
    stock: bool,
    extras: tuple[str, ...],
    wheel: Path | None,
    request: "Request",
    command: tuple[str, ...],
) -> None:
    """Run COMMAND in a cached environment that holds the wheel.

    It runs on the GPU if there is one, and otherwise on the CPU testbed.
    """
    from vllm_fork.build import wheel_info
    from vllm_fork.run import launch
    from vllm_fork.variants import derive

    if stock and wheel:
        raise click.UsageError("Give either --stock or --wheel.")
    if stock and (request.only or request.without):
        raise click.UsageError("The official wheel has no features to choose from.")
    fork, patchset = forks.load_for_build(start, warn=not (stock or wheel))
    if wheel and not request.has_options:
        config = derive.configure_for_wheel(fork, patchset, wheel_info.read(wheel))
        patchset = replace(patchset, config=config)
    elif wheel or stock:  # Nothing is built, so no patch needs to be carried.
        patchset = replace(patchset, config=derive.configure(fork, patchset, request))
    elif request.has_options:
        patchset = derive.load(fork, request)
    launch.launch(patchset, command, stock=stock, given=wheel, extras=extras)
