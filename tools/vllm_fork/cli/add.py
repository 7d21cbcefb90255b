"""`vllm-fork add`."""

from pathlib import Path

import click

from vllm_fork.cli import conclusion, forks, parameters


@click.command()
@click.argument("sources", metavar="FILE|URL|PR...", nargs=-1, required=True)
@click.option("--base", metavar="VERSION|REF", help="The upstream that the patch was written for.")
@parameters.series_option
@parameters.merge_options
@parameters.report_options
@click.pass_obj
def add(
    start: Path,
    sources: tuple[str, ...],
    base: str | None,
    series: str,
    no_auto: bool,
    no_verify: bool,
    as_json: bool,
    markdown: str | None,
) -> None:
    """Take in patches from a file (- for stdin), a URL or an upstream pull request."""
    from vllm_fork.intake import add

    plan = add.add(forks.find(start), series, sources, base, auto=not no_auto, verify=not no_verify)
    conclusion.conclude(plan, as_json, markdown)
