"""`vllm-fork add`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import conclusion, forks, parameters

_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("arguments", metavar="[FILE|DIR|URL|PR]...", nargs=-1)
@click.option(
    "--script",
    metavar="FILE [-- ARGS...]",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Run this Python or shell script on a scratch install of the patched "
    "vLLM, and take what it changes. In ARGS, {vllm} and {site-packages} stand for its folders.",
)
@click.option(
    "--with",
    "requirements",
    metavar="REQUIREMENT",
    multiple=True,
    help="Install this for the script; vllm stands for all of vLLM's dependencies. Repeatable.",
)
@click.option(
    "--cwd", metavar="DIR", type=_FOLDER, help="Run the script here, not in the site-packages."
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1),
    help="Stop the script after this long.  [default: 600]",
)
@click.option("--unconfined", is_flag=True, help="Let the script write wherever you can.")
@click.option(
    "--installed",
    metavar="PATH",
    type=_FOLDER,
    help="Take how this vllm folder, site-packages or environment differs from its release.",
)
@click.option(
    "--git",
    "commits",
    metavar="REPO RANGE",
    nargs=2,
    help="Take the commits BASE..BRANCH of a repository's folder or URL.",
)
@click.option(
    "--base",
    metavar="VERSION|REF|auto",
    help="The upstream that the patch was written for; auto searches the releases.",
)
@click.option("--fuzzy", is_flag=True, help="Take what `patch -p1` takes, and report each guess.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="Leave these files out. Repeatable.")
@click.option("-m", "--message", metavar="TEXT", help="The commit message of the one new patch.")
@click.option("--check", is_flag=True, help="Change nothing, and report on every patch.")
@click.option(
    "--package",
    metavar="NAME",
    help="Patch this package that vLLM requires. Alone, it starts a series with no patch.",
)
@parameters.series_option
@parameters.merge_options
@parameters.report_options
@click.pass_obj
def add(
    start: Path,
    arguments: tuple[str, ...],
    script: Path | None,
    requirements: tuple[str, ...],
    cwd: Path | None,
    timeout: int | None,
    unconfined: bool,
    installed: Path | None,
    commits: tuple[str, str] | None,
    base: str | None,
    fuzzy: bool,
    exclude: tuple[str, ...],
    message: str | None,
    check: bool,
    package: str | None,
    series: str,
    no_auto: bool,
    no_verify: bool,
    as_json: bool,
    markdown: str | None,
) -> None:
    """Take in patches, a script's edits, an edited install or a branch.

    Patches come from files (- for stdin), folders, URLs or upstream's pull requests.
    """
    from vllm_fork.build import required
    from vllm_fork.intake import add
    from vllm_fork.intake.base_search import AUTO
    from vllm_fork.intake.branch import Branch
    from vllm_fork.intake.installed import Installed
    from vllm_fork.intake.patch_source import PatchFiles, PatchSource
    from vllm_fork.intake.script import DEFAULT_SECONDS, Script
    from vllm_fork.intake.targets import Targets
    from vllm_fork.patchset.config import VLLM
    from vllm_fork.rebase.transaction import Options

    ways_in = sum(map(bool, (script or arguments, installed, commits)))
    only_starts = package and not any((ways_in, check, as_json, markdown, base, message))
    if ways_in != 1 and not only_starts:
        raise click.UsageError("Give one of: patches, --script, --installed or --git.")
    if package is not None and series != VLLM:
        raise click.UsageError("Give --package or --series, not both.")
    if (requirements or cwd or timeout or unconfined) and not script:
        raise click.UsageError("--with, --cwd, --timeout and --unconfined go with --script.")
    if fuzzy and (script or installed):
        raise click.UsageError("--fuzzy is for patches, not for --script or --installed.")
    if script and base == AUTO:
        raise click.UsageError("A script runs once, so name its release: --base VERSION.")
    if message is not None and not message.strip():
        raise click.UsageError("The message is empty.")

    source: PatchSource
    if script:
        source = Script(
            script, arguments, requirements, cwd, timeout or DEFAULT_SECONDS, not unconfined
        )
    elif installed:
        source = Installed(installed)
    elif commits:
        source = Branch(*commits, fuzzy)
    else:
        source = PatchFiles(arguments, fuzzy)
    fork = forks.find(start, merges=True)
    options = Options(not no_auto, not no_verify)
    with fork.locked():
        pin = fork.pin(series) if package is None else required.fetch_pin(fork, package)
        targets = Targets(fork.including([pin]), pin.name)
        if only_starts:
            add.start_series(targets)
            console.say(f"Started a series on {pin}. Next: `vllm-fork edit {pin.name}`.")
            return
        report = add.add(
            targets, source, base, options, exclude=exclude, message=message, check=check
        )
    conclusion.conclude(fork, report, as_json, markdown)
