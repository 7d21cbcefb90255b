"""`vllm-fork rebase`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import conclusion, forks, parameters


@click.command()
@click.option("--to", metavar="VERSION|REF", help="Where to.  [default: the newest release]")
@click.option("--git", "remote", metavar="URL", help="Take --to from this git remote.")
@click.option("--archive", is_flag=True, help="Take --to from the package index.")
@parameters.choice_options
@parameters.series_option
@click.option("--check", is_flag=True, help="Change nothing, and report on every patch.")
@parameters.merge_options
@click.option(
    "--fix-imports", is_flag=True, help="Rewrite overlay imports that moved or were renamed."
)
@click.option(
    "--keep-resolutions",
    "keep",
    is_flag=True,
    help="Write resolutions made by hand to patchset/resolutions/, for other clones to replay.",
)
@parameters.report_options
@click.option("--continue", "resume", is_flag=True, help="Go on with what is staged in work/.")
@click.option("--skip", is_flag=True, help="Drop the patch that stopped, and go on.")
@click.option(
    "--park",
    is_flag=True,
    help="Park the patch that stopped, and go on. In a new rebase, park each that stops.",
)
@click.option("--abort", is_flag=True, help="Give up, and leave the fork as it was.")
@click.pass_obj
def rebase(
    start: Path,
    to: str | None,
    remote: str | None,
    archive: bool,
    vllm: str | None,
    only: tuple[str, ...],
    without: tuple[str, ...],
    series: str,
    check: bool,
    no_auto: bool,
    no_verify: bool,
    fix_imports: bool,
    keep: bool,
    as_json: bool,
    markdown: str | None,
    resume: bool,
    skip: bool,
    park: bool,
    abort: bool,
) -> None:
    """Move a series to another upstream.

    With --for, --only or --without nothing moves: it stops at the conflicts of that `build`, and
    keeps your resolutions for it.
    """
    from vllm_fork import git
    from vllm_fork.patchset.fork import Fork
    from vllm_fork.rebase import move, sequencer
    from vllm_fork.rebase.transaction import Action, Options

    is_variant = bool(vllm or only or without)
    if is_variant and any((to is not None, remote, archive, no_auto, park)):
        raise click.UsageError(
            "--for, --only and --without go with none of --to, --git, --archive, --no-auto and "
            "--park."
        )
    starts = any((to is not None, remote, archive, check, no_auto, is_variant))
    if (starts or park) + resume + skip + abort > 1:
        raise click.UsageError(
            "Give one of --continue, --skip and --abort, and neither --park nor an option that "
            "starts a rebase."
        )
    git.require_version(merges=True)
    fork = Fork.find(start)
    goes_on = resume or skip or (park and not starts and fork.rebase_record.exists())
    if forks.recover_interrupted(fork) and (goes_on or abort):
        return
    if abort:
        sequencer.abort(fork, keep=keep)
        console.say(
            f"The rebase is given up, and the {'series' if keep else 'patchset'} is as it was."
        )
        return
    if goes_on:
        action = Action.DELETE if skip else Action.PARK if park else Action.PUSH
        report = sequencer.resume(
            fork, action, verify=not no_verify, fix_imports=fix_imports, keep=keep
        )
    elif is_variant:
        from vllm_fork.patchset.variant import Request
        from vllm_fork.variants import derive

        request = Request(vllm, only, without, verify=not no_verify)
        report = derive.resolve(fork, series, request, check=check, keep=keep)
    else:
        from vllm_fork.sync import resolve_pin

        with fork.locked():
            if not check:
                sequencer.require_ready(fork, fork.pin(series).name)
            pin = fork.pin(series)
            if pin.is_package and not (to or remote or archive):
                from vllm_fork.build import required

                pin = required.follow(pin, required.of_fork(fork).get(pin.name))
            else:
                pin = resolve_pin.resolve(fork.root, pin, to, remote, archive)
            options = Options(not no_auto, not no_verify, fix_imports, park_stops=park)
            report = move.rebase(fork, pin, options, check=check, keep=keep)
    conclusion.conclude(fork, report, as_json, markdown)
