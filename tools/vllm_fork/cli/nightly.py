"""`vllm-fork nightly`."""

from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks


@click.command()
@click.argument("step", type=click.Choice(["try", "publish"]))
@click.option(
    "--branch", default="main", show_default=True, help="Upstream's branch, for the early warning."
)
@click.pass_obj
def nightly(start: Path, step: str, branch: str) -> None:
    """Return the two jobs of the nightly workflow, each for a checkout of its own.

    `try` rebases onto the newest release, builds, checks types and gates, and records what it
    found in dist/nightly. `publish` turns that into one pull request or one issue.
    """
    from vllm_fork.nightly import attempt, outcome, publish

    fork = forks.find(start)
    if step == "try":
        found = attempt.try_newest(fork, branch)
        outcome.save(fork.dist / "nightly", found)
        print(found.state)
    else:
        for line in publish.publish(fork, outcome.load(fork.dist / "nightly")):
            print(console.printable(line))
