"""The command line. Each command imports its stage when it runs, so that `--help` is instant."""

import gc
from pathlib import Path
from typing import NoReturn

import click

from vllm_fork.cli import (
    add,
    build,
    cache,
    doctor,
    drop,
    edit,
    exit_status,
    export,
    gate,
    init,
    nightly,
    park,
    prefetch,
    rebase,
    release,
    run,
    show,
    status,
    sync,
    workflows,
)


@click.group(cls=exit_status.Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-C",
    "start",
    metavar="DIR",
    default=".",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Work on the fork at or above DIR.",
)
@click.version_option(package_name="vllm-fork")
@click.pass_context
def cli(context: click.Context, start: Path) -> None:
    """Keep a patch series on top of vLLM and build a drop-in wheel from it.

    Exit status: 0 done, 1 the answer is no, 2 bad input or environment, 70 a bug.
    """
    context.obj = start


cli.add_command(add.add)
cli.add_command(build.build)
cli.add_command(cache.cache)
cli.add_command(doctor.doctor)
cli.add_command(drop.drop)
cli.add_command(edit.edit)
cli.add_command(export.export)
cli.add_command(gate.gate)
cli.add_command(init.init)
cli.add_command(nightly.nightly)
cli.add_command(park.park)
cli.add_command(prefetch.prefetch)
cli.add_command(rebase.rebase)
cli.add_command(release.release)
cli.add_command(run.run)
cli.add_command(show.show)
cli.add_command(status.status)
cli.add_command(sync.sync)
cli.add_command(park.unpark)
cli.add_command(workflows.workflows)


def main() -> NoReturn:
    gc.set_threshold(500_000)  # Syntax trees are many small objects, with no cycles to find.
    try:
        exit_status.run(lambda: cli.main(prog_name="vllm-fork"))
    finally:
        gc.freeze()  # Or Python would search them all once more as it exits.
