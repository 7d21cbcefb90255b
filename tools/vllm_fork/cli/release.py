"""`vllm-fork release`."""

import json
from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks


@click.command()
@click.argument(
    "paths",
    metavar="[WHEEL]...",
    nargs=-1,
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
)
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Where the releases and their index are.  [default: dist/release]",
)
@click.option("--base-url", metavar="URL", help="Where the index will find each release's folder.")
@click.option("--tag", metavar="NAME", help="Refuse unless this is the release number's tag.")
@click.option("--github", is_flag=True, help="Count and list the releases on GitHub too, by gh.")
@click.option("--build", is_flag=True, help="Build the wheels that are not in dist/.")
@click.option("--json", "as_json", is_flag=True, help="Print release.json, and not the folder.")
@click.option("--plan", is_flag=True, help="Print the runs of the gate that it needs, and stop.")
@click.option("--runner", "runners", metavar="LABEL", multiple=True, help="A runner for --plan.")
@click.pass_obj
def release(
    start: Path,
    paths: tuple[Path, ...],
    out: Path | None,
    base_url: str | None,
    tag: str | None,
    github: bool,
    build: bool,
    as_json: bool,
    plan: bool,
    runners: tuple[str, ...],
) -> None:
    """Assemble a release, and print its folder.

    It holds the WHEELs, or else those that patchset/release.toml lists, or else the default wheel.
    At least one must have passed the gate, and the notes say which did.
    """
    from vllm_fork.release import assemble, contents, preconditions, wheel_list
    from vllm_fork.release.github import require_gh

    if paths and (build or plan):
        raise click.UsageError("--build and --plan go with no WHEEL.")
    if bool(runners) != plan:
        raise click.UsageError("--plan and --runner go together.")
    if github:
        require_gh()
    fork = forks.find(start)
    if plan:
        preconditions.require_matching_tag(fork, fork.config().number, tag)
        print(json.dumps(wheel_list.gate_jobs(fork, list(runners))))
        return
    options = assemble.ReleaseOptions(out or fork.dist / "release", base_url, tag, github, build)
    folder = assemble.release(fork, paths, options)
    console.say(f"The index is in {options.out / 'simple'}. This commit's tag is {folder.name}.")
    print((folder / contents.RECORD).read_text().rstrip() if as_json else folder)
