"""Commands that take a wheel from its tests to its users."""

import json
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
@click.option("--json", "as_json", is_flag=True, help="Print the verdict.")
@click.pass_obj
def gate(start: Path, path: Path | None, only_list: bool, afresh: bool, as_json: bool) -> None:
    """Run upstream's tests and the fork's against a wheel, and record a verdict."""
    from vllm_fork.build import built, wheel
    from vllm_fork.gate import operation, reports

    fork, patchset = forks.buildable(forks.find(start).root)
    if only_list:
        chosen = operation.prepare(fork, patchset)[1]
        files = chosen.upstream | dict.fromkeys(chosen.patched, "changed by a patch")
        for file, reason in (*files.items(), *((file, "the fork's own") for file in chosen.own)):
            print(console.printable(f"{file}\t{reason}"))
        return
    dist, machine = fork.root / "dist", platform.machine()
    subject = built.read(path) if path else built.current(patchset, dist, machine)
    subject = subject or built.read(wheel.build(patchset, dist, machine))
    verdict, folder = operation.gate(fork, patchset, subject, afresh)
    print(json.dumps(verdict, indent=2) if as_json else folder)
    console.say(reports.headline(verdict))
    for words, names in (
        ("no chosen test reaches", verdict["unreached"]),
        ("flaky", [test["test"] for test in verdict["tests"] if test["standing"] == "flaky"]),
    ):
        if names:
            console.warn(f"{words}:{itemize(names)}")
    if not verdict["passed"]:
        culprits = [t["test"] for t in verdict["tests"] if t["standing"] in ("regressed", "broken")]
        raise CheckFailed(
            " ".join(verdict["objections"]) + itemize(culprits),
            f"See summary.md and logs/ in {folder}.",
        )
