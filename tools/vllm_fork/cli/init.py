"""`vllm-fork init`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import conclusion, forks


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
    """Start a new fork in DIR, from this patchset or with none.

    Inside a git repository, the fork becomes a sub-folder of it. For a repository of its own
    there, run `git init DIR` first.
    """
    from vllm_fork.patchset.fork import Fork
    from vllm_fork.scaffold import init

    if version and (remote or rev):
        raise click.UsageError("Give either --version, or --git and --rev.")
    rebases = not empty and bool(version or remote or rev)
    template = forks.find_or_bundled(start, quiet=empty, merges=rebases)
    report = init.init(
        template, folder, empty=empty, version=version, remote=remote, rev=rev, label=label
    )
    console.say(f"The new fork is in {folder}. Its files are not committed yet.")
    if report:
        conclusion.conclude(
            Fork.find(folder), report, as_json=False, markdown=None, from_outside=True
        )
