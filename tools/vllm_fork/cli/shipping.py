"""Commands that take a wheel from its tests to its users."""

import platform
from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks
from vllm_fork.errors import CheckFailed, itemize

_wheel = click.argument(
    "path",
    metavar="[WHEEL]",
    required=False,
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
)


@click.command()
@_wheel
@click.option("--list", "only_list", is_flag=True, help="Print the chosen test files, and stop.")
@click.option("--afresh", is_flag=True, help="Run the official wheel again, despite the cache.")
@click.option(
    "--quick", is_flag=True, help="Run on the official wheel only what does not pass on ours."
)
@click.option("--no-own", is_flag=True, help="Leave out the fork's own tests.")
@click.option(
    "--jobs",
    metavar="N",
    type=click.IntRange(1),
    help="Test files to run at once.  [default: by cores and memory; 1 with a GPU]",
)
@click.option(
    "--prepare", is_flag=True, help="Install the wheel, fetch the models, and run no test."
)
@click.option("--json", "as_json", is_flag=True, help="Print the verdict.")
@click.pass_obj
def gate(
    start: Path,
    path: Path | None,
    only_list: bool,
    afresh: bool,
    quick: bool,
    no_own: bool,
    jobs: int | None,
    prepare: bool,
    as_json: bool,
) -> None:
    """Run upstream's tests and the fork's against a wheel, and record a verdict.

    `release` does not accept a verdict from --quick or --no-own.
    """
    from vllm_fork.build import built, wheel
    from vllm_fork.gate import operation, reports
    from vllm_fork.gate.comparison import Standing
    from vllm_fork.gate.options import Options

    if prepare and (only_list or as_json):
        raise click.UsageError("--prepare goes with neither --list nor --json.")
    options = Options(afresh, quick, no_own, jobs)
    fork, patchset = forks.buildable(forks.find(start).root)
    if only_list:
        chosen = operation.prepare(fork, patchset, options)[1]
        own = [(file, "the fork's own") for file in chosen.own]
        for file, reason in (*chosen.reasons.items(), *own):
            print(console.printable(f"{file}\t{reason}"))
        return
    dist, machine = fork.dist, platform.machine()
    subject = built.read(path) if path else built.current(patchset, dist, machine)
    subject = subject or built.read(wheel.build(patchset, dist, machine))
    if prepare:
        print(operation.install(fork, patchset, subject))
        return
    verdict, folder = operation.gate(fork, patchset, subject, options)
    print(verdict.to_json() if as_json else folder)
    console.say(reports.headline(verdict))
    if verdict.unreached:
        console.warn(f"no chosen test reaches:{itemize(verdict.unreached)}")
    if flaky := verdict.tests_with(Standing.FLAKY):
        console.warn(f"flaky:{itemize([test.test for test in flaky])}")
    if not verdict.passed:
        culprits = [test.test for test in verdict.tests if test.standing.fails]
        raise CheckFailed(
            " ".join(verdict.objections) + itemize(culprits),
            f"See summary.md and logs/ in {folder}.",
        )


@click.command()
@_wheel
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
    from vllm_fork.release import assembling

    fork = forks.find(start)
    out = out or fork.dist / "release"
    folder = assembling.release(
        fork, fork.load(), path, out=out, base_url=base_url, tag=tag, on_github=github
    )
    console.say(f"The index is in {out / 'simple'}. This commit's tag is {folder.name}.")
    print(folder)


@click.command()
@click.argument("step", type=click.Choice(["try", "publish"]))
@click.option(
    "--branch", default="main", show_default=True, help="Upstream's branch, for the early warning."
)
@click.pass_obj
def nightly(start: Path, step: str, branch: str) -> None:
    """The two jobs of the nightly workflow, each for a checkout of its own.

    `try` rebases onto the newest release, builds and gates, and records what it found in
    dist/nightly. `publish` turns that into one pull request or one issue.
    """
    from vllm_fork.nightly import outcome, publishing, trying

    fork = forks.find(start)
    if step == "try":
        found = trying.attempt(fork, branch)
        outcome.save(fork.dist / "nightly", found)
        print(found.state)
    else:
        for line in publishing.publish(fork, outcome.load(fork.dist / "nightly")):
            print(console.printable(line))
