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
    """Keep a patch in the patchset, and out of the wheel, with those that depend on it."""
    from vllm_fork.rebase import park
    from vllm_fork.rebase.transaction import Options

    fork = forks.find(start, merges=True)
    changes = park.park(fork, series, name, reason, Options(not no_auto, not no_verify))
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
    """Merge a parked patch back into its series, with those that were parked with it."""
    from vllm_fork.rebase import park
    from vllm_fork.rebase.transaction import Options

    fork = forks.find(start, merges=True)
    report = park.unpark(fork, series, name, Options(not no_auto, not no_verify))
    conclusion.conclude(fork, report, as_json, markdown)
