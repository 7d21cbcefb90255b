"""`vllm-fork build`."""

import platform
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vllm_fork.cli import forks, parameters
from vllm_fork.errors import ForkError

if TYPE_CHECKING:
    from vllm_fork.patchset.variant import Request


@click.command()
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Where to put the wheel. Older ones stay there.  [default: the fork's dist/]",
)
@click.option(
    "--arch",
    type=click.Choice(["x86_64", "aarch64"]),
    help="[default: x86_64; from source, this machine's]",
)
@click.option(
    "--delta",
    "with_delta",
    is_flag=True,
    help="Also write a small program that turns a stock install into this build.",
)
@parameters.variant_options
@click.option("--from-source", is_flag=True, help="Compile, with upstream's own build.")
@click.option("--whole", is_flag=True, help="Compile everything, even if less would do.")
@click.option("--cuda-arch", metavar="8.0,9.0", help="[default: this machine's GPUs]")
@click.option(
    "--device",
    type=click.Choice(["cuda", "tpu", "empty"]),
    help="Upstream's VLLM_TARGET_DEVICE.  [default: cuda]",
)
@click.option("--jobs", metavar="N", type=click.IntRange(1), help="[default: by cores and memory]")
@click.option(
    "--sources",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Copies of the repositories that CMake would fetch, such as DIR/cutlass.",
)
@click.option(
    "--torch",
    metavar="PATH",
    type=click.Path(exists=True, path_type=Path),
    help="Build against the torch of this Python or virtual environment.  [default: install it]",
)
@click.pass_obj
def build(
    start: Path,
    out: Path | None,
    arch: str | None,
    with_delta: bool,
    request: "Request",
    from_source: bool,
    whole: bool,
    cuda_arch: str | None,
    device: str | None,
    jobs: int | None,
    sources: Path | None,
    torch: Path | None,
) -> None:
    """Build the wheel and print its path, and then those of patched packages and of any delta."""
    from vllm_fork.build import official, wheel, wheel_info, wheel_lock

    if not from_source and any((whole, cuda_arch, device, jobs, sources, torch)):
        raise click.UsageError("The options after --from-source need it.")
    if with_delta:
        from vllm_fork.build import delta

        if from_source:
            raise ForkError(delta.NONE_FROM_SOURCE, "Leave out --delta, and install the wheel.")
    fork, patchset = forks.load_for_build(start)
    if request.has_options:
        from vllm_fork.variants import derive

        patchset = derive.load(fork, request)
    folder, keep_others = out or fork.dist, out is not None
    if from_source:
        from vllm_fork.build.source import builder

        options = builder.SourceOptions(
            whole, device or builder.CUDA, cuda_arch, jobs, sources, torch, keep_others
        )
        paths = [builder.build(patchset, folder, arch or platform.machine(), options)]
    else:
        arch = arch or official.default_architecture(patchset.config)
        if not request.has_options:
            patchset = wheel_lock.record(fork, patchset, arch)
        paths = [wheel.build(patchset, folder, arch, keep_others)]
    if patchset.patched_packages:
        paths = wheel_info.read(paths[0]).paths
    if with_delta and arch:
        base = official.base_artifact(patchset.config, arch)
        paths.append(delta.write_for(folder, wheel_info.read(paths[0]), base))
    print(*paths, sep="\n")
