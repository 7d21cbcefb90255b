"""`vllm-fork edit`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks


@click.command()
@click.argument("series", default="vllm")
@click.pass_obj
def edit(start: Path, series: str) -> None:
    """Open a series as commits in work/SERIES (default: vllm)."""
    from vllm_fork.series import workspace

    opened = workspace.edit(forks.find(start), series)
    console.say(f"Commit in {opened} with git, then run `vllm-fork export`.")
    print(opened.path)
