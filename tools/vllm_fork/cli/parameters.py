"""Options and arguments that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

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


def choice_options(command: _F) -> _F:
    """Add `--for`, `--only` and `--without` to a command."""
    release = click.option(
        "--for",
        "vllm",
        metavar="VERSION",
        callback=_not_empty,
        help="Another vLLM release. The fork stays on its own.",
    )
    features: dict[str, Any] = {"metavar": "FEATURE", "multiple": True, "callback": _split}
    only = click.option("--only", **features, help="Leave out the other features. Repeatable.")
    without = click.option("--without", **features, help="Leave out this feature. Repeatable.")
    return release(only(without(command)))


def variant_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that ask for a variant, and pass them to the command as `request`."""

    @choice_options
    @click.option(
        "--base-wheel",
        metavar="FILE|URL",
        callback=_not_empty,
        help="Another official build of the same source, such as +cu129 or ROCm.",
    )
    @click.option("--no-verify", is_flag=True, help="With those: report problems, but go on.")
    @functools.wraps(command)
    def with_request(
        *arguments: object,
        vllm: str | None,
        only: tuple[str, ...],
        without: tuple[str, ...],
        base_wheel: str | None,
        no_verify: bool,
        **options: object,
    ) -> None:
        from vllm_fork.patchset.variant import Request

        if no_verify and not (vllm or only or without):
            raise click.UsageError("--no-verify needs --for, --only or --without.")
        request = Request(vllm, only, without, base_wheel, verify=not no_verify)
        command(*arguments, request=request, **options)

    return with_request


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


def _not_empty(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text == "":
        raise click.BadParameter("It is empty.")
    return text


def _split(
    _context: click.Context, _option: click.Parameter, lists: tuple[str, ...]
) -> tuple[str, ...]:
    return tuple(name.strip() for names in lists for name in names.split(","))
