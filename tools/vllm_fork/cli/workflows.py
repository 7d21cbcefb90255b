"""`vllm-fork workflows`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks


@click.command()
@click.option("--force", is_flag=True, help="Replace the files that differ.")
@click.option("--enterprise-server", is_flag=True, help="Use only what Enterprise Server has.")
@click.pass_obj
def workflows(start: Path, force: bool, enterprise_server: bool) -> None:
    """Write this toolkit's GitHub workflows for the fork, and print the files that changed.

    For a fork in a sub-folder, they go to the root of the repository.
    """
    from vllm_fork.patchset import backups
    from vllm_fork.scaffold import workflows

    fork = forks.find(start)
    files = workflows.files_for(fork, enterprise_server=enterprise_server)
    if not force:
        workflows.require_no_others(files, "--force replaces them, and keeps copies.")
    for path in workflows.differing(files):
        backups.keep_file(fork, path)
    written = workflows.write(files)
    for path in written:
        print(path)
    console.say("Review these, and commit them." if written else "The workflows are up to date.")
