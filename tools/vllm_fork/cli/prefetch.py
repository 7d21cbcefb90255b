"""`vllm-fork prefetch`."""

import platform
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vllm_fork.cli import forks, parameters

if TYPE_CHECKING:
    from vllm_fork.patchset.variant import Request


@click.command()
@parameters.variant_options
@click.pass_obj
def prefetch(start: Path, request: "Request") -> None:
    """Build the wheel, download what `gate` needs, and print the wheel's path.

    None of upstream's code runs, so a workflow can give this step credentials for the package
    index and for git, and give the gate none.
    """
    from vllm_fork.build import wheel, wheel_info
    from vllm_fork.gate import prefetch
    from vllm_fork.variants import derive

    fork, _ = forks.load_for_build(forks.find(start).root)
    patchset = derive.load(fork, request)
    built = wheel_info.read(wheel.build(patchset, fork.dist, platform.machine()))
    prefetch.prefetch(fork, patchset, built)
    print(built.path)
