"""The `rebase` command, and the options and report that `add` and `drop` share with it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from vllm_fork import console
from vllm_fork.cli import forks
from vllm_fork.errors import CheckFailed

if TYPE_CHECKING:
    from vllm_fork.rebase.plan import Plan

_F = TypeVar("_F", bound=Callable[..., None])

series_option = click.option("--series", metavar="NAME", default="vllm", show_default=True)


def merge_options(command: _F) -> _F:
    no_auto = click.option("--no-auto", is_flag=True, help="Resolve nothing that git does not.")
    no_verify = click.option("--no-verify", is_flag=True, help="Report problems, but go on.")
    return no_auto(no_verify(command))


def report_options(command: _F) -> _F:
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


@click.command()
@click.option("--to", metavar="VERSION|REF", help="Where to.  [default: the newest release]")
@click.option("--git", "remote", metavar="URL", help="Take --to from this git remote.")
@click.option("--archive", is_flag=True, help="Take --to from the package index.")
@series_option
@click.option("--check", is_flag=True, help="Change nothing, and report on every patch.")
@merge_options
@click.option("--fix-imports", is_flag=True, help="Rewrite overlay imports that only moved.")
@report_options
@click.option("--continue", "resume", is_flag=True, help="Go on with what is staged in work/.")
@click.option("--skip", is_flag=True, help="Drop the patch that stopped, and go on.")
@click.option("--abort", is_flag=True, help="Give up, and leave the fork as it was.")
@click.pass_obj
def rebase(
    start: Path,
    to: str | None,
    remote: str | None,
    archive: bool,
    series: str,
    check: bool,
    no_auto: bool,
    no_verify: bool,
    fix_imports: bool,
    as_json: bool,
    markdown: str | None,
    resume: bool,
    skip: bool,
    abort: bool,
) -> None:
    """Move a series to another upstream."""
    from vllm_fork.patchset.fork import Fork
    from vllm_fork.rebase import operation

    starts = any((to is not None, remote, archive, check, no_auto))
    if starts + resume + skip + abort > 1:
        raise click.UsageError(
            "Give one of --continue, --skip and --abort, and no option that starts a rebase."
        )
    fork = Fork.find(start)
    if forks.settle(fork) and (resume or skip or abort):
        return
    if abort:
        operation.abort(fork)
        console.say("The rebase is given up, and the patchset is as it was.")
    elif resume or skip:
        plan = operation.resume(fork, skip=skip, verify=not no_verify, fix_imports=fix_imports)
        conclude(plan, as_json, markdown)
    else:
        from vllm_fork.sync import target

        with fork.locked():
            if not check:
                operation.require_ready(fork, fork.pin(series).name)
            pin = target.resolve(fork.root, fork.pin(series), to, remote, archive)
            plan = operation.rebase(
                fork,
                pin,
                check=check,
                auto=not no_auto,
                verify=not no_verify,
                fix_imports=fix_imports,
            )
        conclude(plan, as_json, markdown)


def conclude(plan: "Plan", as_json: bool, markdown: str | None) -> None:
    """Print the report, and say what to do next."""
    from vllm_fork.rebase import markdown as as_markdown
    from vllm_fork.rebase import report, terminal

    document, job = report.of(plan), plan.job
    if as_json:
        print(json.dumps(document, indent=2))
    elif markdown == "-":
        print(as_markdown.render(document), end="")
    else:
        print(terminal.render(document))
    if markdown and markdown != "-":
        Path(markdown).write_text(as_markdown.render(document), encoding="utf-8")

    if plan.is_complete:
        if job.command == "add" and all(step.outcome.drops for step in plan.steps):
            raise CheckFailed("Nothing was added.")
        if job.command == "rebase" and job.source == job.target:
            console.say(f"The series is on {job.target} already.")
        elif not plan.is_trial:
            console.say("Done. Review the changes to the fork, and commit them.")
    elif plan.is_trial:
        raise CheckFailed(
            f"The series does not carry to {job.target} unaided. Nothing was changed."
        )
    elif step := plan.obstacle:
        accept = "" if step.conflicts else " If it is right as it is, add --no-verify."
        raise CheckFailed(
            f"Stopped at {step.patch.name}. The patchset is not changed yet.",
            f"Fix it in work/{job.series}, `git add` the files, and run `vllm-fork rebase "
            f"--continue`.{accept}\n`--skip` drops the patch, and `--abort` gives up.",
        )
    else:
        raise CheckFailed(
            f"The overlay's imports do not hold on {job.target}. The patchset is not changed yet.",
            "Edit patchset/overlay and run `vllm-fork rebase --continue`; with --fix-imports, that "
            "makes the mechanical fixes for you. `--abort` gives up.",
        )
