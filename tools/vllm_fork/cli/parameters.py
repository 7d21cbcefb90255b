"""Options and arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

_F = TypeVar("_F", bound=Callable[..., None])

series_option = click.option("--series", metavar="NAME", default="vllm", show_default=True)

wheel_argument = click.argument(
    "path",
    metavar="[WHEEL]",
    required=False,
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
)


def merge_options(command: _F) -> _F:
    """Add `--no-auto` and `--no-verify` to a command."""
    no_auto = click.option("--no-auto", is_flag=True, help="Resolve nothing that git does not.")
    no_verify = click.option("--no-verify", is_flag=True, help="Report problems, but go on.")
    return no_auto(no_verify(command))


def report_options(command: _F) -> _F:
    """Add `--json` and `--markdown` to a command."""
    as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
    markdown = click.option(
        "--markdown",
        metavar="FILE",
        type=click.Path(dir_okay=False, writable=True, allow_dash=True),
        callback=_in_a_folder,
        help="Write the report as Markdown too; with -, print only that.",
    )
    return as_json(markdown(command))


def _in_a_folder(_context: click.Context, _option: click.Parameter, path: str | None) -> str | None:
    if path and not Path(path).parent.is_dir():
        raise click.BadParameter(f"There is no folder {Path(path).parent}.")
    return path
