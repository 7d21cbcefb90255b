"""`vllm-fork status`."""

import json
from pathlib import Path

import click

from vllm_fork.cli import forks


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_obj
def status(start: Path, as_json: bool) -> None:
    """Show the pins, the patches and any edit or rebase under way."""
    from vllm_fork.status import collect, render

    state = collect(forks.find(start))
    print(json.dumps(state, indent=2) if as_json else render(state))
