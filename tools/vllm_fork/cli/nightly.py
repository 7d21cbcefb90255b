"""`vllm-fork nightly`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks


@click.command()
@click.argument("step", type=click.Choice(["try", "rebase", "test", "publish"]))
@click.option(
    "--branch", default="main", show_default=True, help="Upstream's branch, for the early warning."
)
@click.pass_obj
def nightly(start: Path, step: str, branch: str) -> None:
    """Run a step of the nightly workflow.

    `try` rebases onto the newest release, builds, checks types and gates, and records what it
    found in dist/nightly. `publish`, in a checkout of its own, turns that into one pull request or
    one issue.

    `rebase` and `test` are the two halves of `try`. The first does the downloading, and only the
    second runs upstream's code. Each prints its result.
    """
    from vllm_fork.nightly import attempt, outcome, publish
    from vllm_fork.release.github import require_gh

    if step == "publish":
        require_gh()
    fork = forks.find(start, merges=True)
    folder = fork.dist / "nightly"
    if step in ("try", "rebase"):
        rebased = attempt.rebase_onto_newest(fork, branch)
        outcome.save_attempt(folder, rebased)
        if step == "rebase":
            print(rebased.state)
            console.say(outcome.describe_attempt(folder, rebased))
    if step in ("try", "test"):
        night = attempt.check_and_gate(fork, outcome.load_attempt(folder))
        outcome.save(folder, night)
        print(night.state)
    if step == "publish":
        for line in publish.publish(fork, outcome.load(folder)):
            print(console.printable(line))
