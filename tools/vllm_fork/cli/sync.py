"""`vllm-fork sync`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks


@click.command()
@click.option("--check", is_flag=True, help="Change nothing; exit 1 if anything disagrees.")
@click.option("--force", is_flag=True, help="Discard local changes in upstream/, and keep a copy.")
@click.pass_obj
def sync(start: Path, check: bool, force: bool) -> None:
    """Make upstream/ and its gitlink match the pin."""
    from vllm_fork.sync import submodule

    fork = forks.find(start)
    if not check:
        console.say(f"upstream/ is at {submodule.sync(fork, force)}.")
        return
    submodule.check(fork)
    if submodule.has_gitlink(fork):
        console.say("The submodule agrees with the pin.")
    else:
        place = "not in a repository"
        if fork.subfolder:
            place = "in a sub-folder of its repository"
        elif fork.repository:
            place = "in a SHA-256 repository"
        console.say(f"Nothing to sync. The fork is {place}, so upstream/ has no gitlink.")
