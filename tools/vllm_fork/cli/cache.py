"""`vllm-fork cache` and `vllm-fork cache prune`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vllm_fork import console
from vllm_fork.errors import ForkError, itemize

if TYPE_CHECKING:
    from vllm_fork.patchset.fork import Fork

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(invoke_without_command=True)
@_json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """Show what the cache holds, and what is using it."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"as_json": as_json}}
        return
    from vllm_fork.cache import inventory, report

    contents = inventory.take(_find_fork(context.obj))
    if as_json:
        print(json.dumps(report.describe_inventory(contents), indent=2))
    else:
        print(console.printable(report.render_inventory(contents)))


@cache.command()
@click.option(
    "--older-than",
    "days",
    metavar="DAYS",
    type=click.IntRange(0, 100_000),
    default=30,
    show_default=True,
    help="How long an entry must have gone unused. 0 takes all that is not in use.",
)
@click.option("--dry-run", "--check", is_flag=True, help="Only say what would be removed.")
@_json_option
@click.pass_obj
def prune(start: Path, days: int, dry_run: bool, as_json: bool) -> None:
    """Remove what has long gone unused.

    It keeps what a running command uses, and what a fork's pin, work tree or stopped rebase needs.
    """
    from vllm_fork.cache import prune, report

    result = prune.prune(_find_fork(start), days, dry_run)
    if as_json:
        print(json.dumps(report.describe_pruning(result), indent=2))
    else:
        print(console.printable(report.render_pruning(result)))
    if result.failures:
        raise ForkError(
            f"Some entries could not be removed:{itemize(result.failures)}",
            "Check their permissions and prune again. A half-removed folder is `.NAME.*.partial`.",
        )


def _find_fork(start: Path) -> "Fork | None":
    from vllm_fork.patchset.fork import Fork

    try:
        return Fork.find(start)
    except ForkError:
        return None
