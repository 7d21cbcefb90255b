"""Commands that change which patches there are."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks, rebasing


@click.command()
@click.argument("series", default="vllm")
@click.pass_obj
def edit(start: Path, series: str) -> None:
    """Open a series as commits in work/SERIES (default: vllm)."""
    from vllm_fork.series import workspace

    opened = workspace.edit(forks.find(start), series)
    console.say(f"Commit in {opened} with git, then run `vllm-fork export`.")
    print(opened.path)


@click.command()
@click.argument("series", required=False)
@click.option("--check", is_flag=True, help="Change nothing; exit 1 if work is not exported.")
@click.option("--force", is_flag=True, help="Overwrite patches that changed since `edit`.")
@click.pass_obj
def export(start: Path, series: str | None, check: bool, force: bool) -> None:
    """Write the commits in work/ back as patches (default: every open series)."""
    from vllm_fork.series.export import export

    if changes := export(forks.find(start), series, check=check, force=force):
        print(console.printable("\n".join(changes)))
    else:
        console.say("Nothing to export.")


@click.command()
@click.argument("sources", metavar="FILE|URL|PR...", nargs=-1, required=True)
@click.option("--base", metavar="VERSION|REF", help="The upstream that the patch was written for.")
@rebasing.series_option
@rebasing.merge_options
@rebasing.report_options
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
    from vllm_fork.intake import adding

    plan = adding.add(
        forks.find(start), series, sources, base, auto=not no_auto, verify=not no_verify
    )
    rebasing.conclude(plan, as_json, markdown)


@click.command()
@click.argument("name")
@rebasing.series_option
@rebasing.merge_options
@click.pass_obj
def drop(start: Path, name: str, series: str, no_auto: bool, no_verify: bool) -> None:
    """Remove a patch, and fit the later ones to its absence."""
    from vllm_fork.intake import dropping

    changes = dropping.drop(forks.find(start), series, name, auto=not no_auto, verify=not no_verify)
    print(console.printable("\n".join(changes)))


@click.command()
@click.argument(
    "folder", metavar="DIR", type=click.Path(file_okay=False, resolve_path=True, path_type=Path)
)
@click.option("--empty", is_flag=True, help="Start with no patches, overlay or gemlite.")
@click.option("--version", metavar="V", help="Pin this release.  [default: this patchset's pin]")
@click.option("--git", "remote", metavar="URL", help="Pin a commit of this git remote.")
@click.option("--rev", metavar="REF", help="With --git.  [default: the newest release's tag]")
@click.option("--label", metavar="NAME", help="The fork's name in its wheel's version.")
@click.pass_obj
def init(
    start: Path,
    folder: Path,
    empty: bool,
    version: str | None,
    remote: str | None,
    rev: str | None,
    label: str | None,
) -> None:
    """Start a new fork in DIR, from this patchset or with none."""
    from vllm_fork.intake import founding

    if version and (remote or rev):
        raise click.UsageError("Give either --version, or --git and --rev.")
    template = forks.find_or_bundled(start, quiet=empty)
    plan = founding.init(
        template, folder, empty=empty, version=version, remote=remote, rev=rev, label=label
    )
    console.say(f"The new fork is in {folder}. Its files are not committed yet.")
    if plan:
        rebasing.conclude(plan, as_json=False, markdown=None)
