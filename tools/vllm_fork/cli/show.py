"""`vllm-fork show`."""

from pathlib import Path

import click

from vllm_fork.cli import forks, parameters


@click.command()
@click.argument("name")
@click.option(
    "--to",
    metavar="VERSION|REF",
    help="Compare upstream up to here.  [default: the newest release]",
)
@click.option("--since", metavar="VERSION|REF", help="Compare from this older upstream instead.")
@parameters.series_option
@click.pass_obj
def show(start: Path, name: str, to: str | None, since: str | None, series: str) -> None:
    """Show one patch, and what upstream has changed around it."""
    from vllm_fork.show import around, describe

    if to is not None and since is not None:
        raise click.UsageError("Give either --to or --since.")
    fork = forks.find(start)
    name, text = describe(fork, series, name)
    print(text, end="\n\n", flush=True)
    print(around(fork, series, name, to, since))
