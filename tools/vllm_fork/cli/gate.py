"""`vllm-fork gate`."""

import platform
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vllm_fork import console
from vllm_fork.cli import forks, parameters
from vllm_fork.errors import CheckFailed, itemize

if TYPE_CHECKING:
    from vllm_fork.patchset.variant import Request


@click.command()
@parameters.wheel_argument
@parameters.variant_options
@click.option("--list", "only_list", is_flag=True, help="Print the chosen test files, and stop.")
@click.option("--afresh", is_flag=True, help="Ignore cached results, and an interrupted run.")
@click.option(
    "--quick", is_flag=True, help="Run on the official wheel only what does not pass on ours."
)
@click.option("--no-own", is_flag=True, help="Leave out the fork's own tests.")
@click.option(
    "--short", is_flag=True, help="Leave out the related files, and gate.toml's [long] tests."
)
@click.option(
    "--jobs",
    metavar="N",
    type=click.IntRange(1),
    help="Test files to run at once.  [default: by cores and memory; 1 with a GPU]",
)
@click.option(
    "--prepare", is_flag=True, help="Install the wheel, fetch the models, and run no test."
)
@click.option("--unconfined", is_flag=True, help="Let the tests write wherever you can.")
@click.option("--json", "as_json", is_flag=True, help="Print the verdict.")
@click.pass_obj
def gate(
    start: Path,
    path: Path | None,
    request: "Request",
    only_list: bool,
    afresh: bool,
    quick: bool,
    no_own: bool,
    short: bool,
    jobs: int | None,
    prepare: bool,
    unconfined: bool,
    as_json: bool,
) -> None:
    """Run upstream's tests and the fork's against a wheel, and record a verdict.

    After an interrupt, it goes on from the files that it had finished. `release` does not accept
    a verdict from --quick, --short or --no-own.
    """
    from vllm_fork.build import wheel, wheel_info
    from vllm_fork.gate import isolation, pipeline, reports
    from vllm_fork.gate.comparison import Status
    from vllm_fork.gate.options import GateOptions
    from vllm_fork.variants import derive

    if prepare and (only_list or as_json):
        raise click.UsageError("--prepare goes with neither --list nor --json.")
    options = GateOptions(afresh, quick, no_own, short, jobs, unconfined)
    fork, patchset = forks.load_for_build(forks.find(start).root)
    if request.has_options:
        patchset = derive.load(fork, request)
    elif path:
        patchset = derive.load_for_wheel(fork, wheel_info.read(path))
    if only_list:
        chosen = pipeline.choose_tests(pipeline.make_harness(fork, patchset, options))
        own = [(file, "the fork's own") for file in chosen.own]
        for file, reason in (*chosen.reasons.items(), *own):
            print(console.printable(f"{file}\t{reason}"))
        return
    dist, machine = fork.dist, platform.machine()
    subject = wheel_info.read(path) if path else wheel_info.current(patchset, dist, machine)
    subject = subject or wheel_info.read(wheel.build(patchset, dist, machine))
    if prepare:
        print(pipeline.install(fork, patchset, subject))
        return
    verdict, folder = pipeline.gate(fork, patchset, subject, options)
    print(verdict.to_json() if as_json else folder)
    console.say(reports.headline(verdict))
    if verdict.unreached:
        console.warn(f"no chosen test reaches:{itemize(verdict.unreached)}")
    if flaky := verdict.tests_with(Status.FLAKY):
        console.warn(f"flaky:{itemize([test.test for test in flaky])}")
    if unlike := verdict.tests_with(Status.FAILS_DIFFERENTLY):
        console.warn(
            "these fail on both wheels, but in different ways; summary.md has both messages:"
            + itemize([test.test for test in unlike])
        )
    if not verdict.passed:
        culprits = [test.test for test in verdict.tests if test.standing.fails]
        remedy = f"See summary.md and logs/ in {folder}."
        if not unconfined and any(isolation.is_blocked_write(t.message) for t in verdict.tests):
            remedy += " Tests can write only to scratch folders, such as $TMPDIR and $HOME."
        raise CheckFailed(" ".join(verdict.objections) + itemize(culprits), remedy)
