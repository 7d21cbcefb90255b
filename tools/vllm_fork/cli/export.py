"""`vllm-fork export`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks


@click.command()
@click.argument("series", required=False)
@click.option("--check", is_flag=True, help="Change nothing; exit 1 if work is not exported.")
@click.option("--force", is_flag=True, help="Overwrite patches that changed since `edit`.")
@click.pass_obj
def export(start: Path, series: str | None, check: bool, force: bool) -> None:
    """Write the commits in work/ back as patches (default: every open series)."""
    from vllm_fork.series.export import export

    if changes := export(forks.find(start), series, check=check, force=force):
        print(console.printable("\n".join(changes)))
    else:
        console.say("Nothing to export.")
