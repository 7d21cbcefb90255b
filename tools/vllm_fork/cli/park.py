"""`vllm-fork park` and `vllm-fork unpark`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import conclusion, forks, parameters


@click.command()
@click.argument("name")
@click.option("--reason", metavar="TEXT", default="", help="Why, for status and release notes.")
@parameters.series_option
@parameters.merge_options
@click.pass_obj
def park(start: Path, name: str, reason: str, series: str, no_auto: bool, no_verify: bool) -> None:
    """Keep a patch in the patchset, and out of the wheel."""
    from vllm_fork.intake import park

    fork = forks.find(start)
    changes = park.park(fork, series, name, reason, auto=not no_auto, verify=not no_verify)
    print(console.printable("\n".join(changes)))


@click.command()
@click.argument("name")
@parameters.series_option
@parameters.merge_options
@parameters.report_options
@click.pass_obj
def unpark(
    start: Path,
    name: str,
    series: str,
    no_auto: bool,
    no_verify: bool,
    as_json: bool,
    markdown: str | None,
) -> None:
    """Merge a parked patch back into its series."""
    from vllm_fork.intake import park

    fork = forks.find(start)
    plan = park.unpark(fork, series, name, auto=not no_auto, verify=not no_verify)
    conclusion.conclude(fork, plan, as_json, markdown)
