"""`vllm-fork sync`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks


@click.command()
@click.option("--check", is_flag=True, help="Change nothing; exit 1 if anything disagrees.")
@click.option("--force", is_flag=True, help="Discard local changes in upstream/.")
@click.pass_obj
def sync(start: Path, check: bool, force: bool) -> None:
    """Make upstream/ and its gitlink match the pin."""
    from vllm_fork.sync import submodule

    if check:
        submodule.check(forks.find(start))
        console.say("The submodule agrees with the pin.")
    else:
        console.say(f"upstream/ is at {submodule.sync(forks.find(start), force)}.")
