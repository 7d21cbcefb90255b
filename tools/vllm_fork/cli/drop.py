"""`vllm-fork drop`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks, parameters


@click.command()
@click.argument("name")
@parameters.series_option
@parameters.merge_options
@click.pass_obj
def drop(start: Path, name: str, series: str, no_auto: bool, no_verify: bool) -> None:
    """Remove a patch, and fit the later ones to its absence."""
    from vllm_fork.rebase import drop
    from vllm_fork.rebase.transaction import Options

    fork = forks.find(start, merges=True)
    changes = drop.drop(fork, series, name, Options(not no_auto, not no_verify))
    print(console.printable("\n".join(changes)))
