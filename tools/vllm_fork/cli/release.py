"""`vllm-fork release`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks, parameters


@click.command()
@parameters.wheel_argument
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Where the releases and their index are.  [default: dist/release]",
)
@click.option("--base-url", metavar="URL", help="Where the index will find each release's folder.")
@click.option("--tag", metavar="NAME", help="Refuse unless this is the release number's tag.")
@click.option("--github", is_flag=True, help="Count and list the releases on GitHub too, by gh.")
@click.pass_obj
def release(
    start: Path,
    path: Path | None,
    out: Path | None,
    base_url: str | None,
    tag: str | None,
    github: bool,
) -> None:
    """Assemble a release from a wheel that has passed the gate, and print its folder."""
    from vllm_fork.release import assemble

    fork = forks.find(start)
    out = out or fork.dist / "release"
    folder = assemble.release(
        fork, fork.load(), path, out=out, base_url=base_url, tag=tag, on_github=github
    )
    console.say(f"The index is in {out / 'simple'}. This commit's tag is {folder.name}.")
    print(folder)
