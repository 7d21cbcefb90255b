"""Commands that read the patchset."""

import json
import platform
from pathlib import Path

import click

from vllm_fork import console
from vllm_fork.cli import forks
from vllm_fork.errors import CheckFailed


@click.command()
@click.option("--check", is_flag=True, help="Change nothing; exit 1 if anything disagrees.")
@click.option("--force", is_flag=True, help="Discard local changes in upstream/.")
@click.pass_obj
def sync(start: Path, check: bool, force: bool) -> None:
    """Make upstream/ and its gitlink match the pin."""
    from vllm_fork.sync import submodule

    if check:
        submodule.check(forks.find(start))
        console.say("The submodule agrees with the pin.")
    else:
        console.say(f"upstream/ is at {submodule.sync(forks.find(start), force)}.")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_obj
def status(start: Path, as_json: bool) -> None:
    """Show the pins, the patches and any edit or rebase under way."""
    from vllm_fork.status import collect, render

    state = collect(forks.find(start))
    print(json.dumps(state, indent=2) if as_json else render(state))


@click.command()
def doctor() -> None:
    """Check that this machine can rebase, run and gate; exit 1 if it cannot."""
    from vllm_fork.doctor import problems

    if found := list(problems()):
        raise CheckFailed("This machine is not ready.\n\n" + "\n\n".join(found))
    console.say("This machine can rebase, run and gate.")


@click.command()
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Where to put the wheel.  [default: the fork's dist/]",
)
@click.option(
    "--arch",
    type=click.Choice(["x86_64", "aarch64"]),
    help="[default: x86_64; from source, this machine's]",
)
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
@click.pass_obj
def build(
    start: Path,
    out: Path | None,
    arch: str | None,
    from_source: bool,
    whole: bool,
    cuda_arch: str | None,
    device: str | None,
    jobs: int | None,
    sources: Path | None,
) -> None:
    """Build the wheel and print its path."""
    from vllm_fork.build import wheel

    if not from_source and any((whole, cuda_arch, device, jobs, sources)):
        raise click.UsageError("The options after --from-source need it.")
    fork, patchset = forks.buildable(start)
    folder = out or fork.dist
    if from_source:
        from vllm_fork.build.source import operation

        options = operation.Options(whole, device or operation.CUDA, cuda_arch, jobs, sources)
        print(operation.build(patchset, folder, arch or platform.machine(), options))
    else:
        print(wheel.build(patchset, folder, arch or "x86_64"))


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--stock", is_flag=True, help="Use the official wheel instead of ours.")
@click.option(
    "--with", "extras", metavar="REQUIREMENT", multiple=True, help="Also install this. Repeatable."
)
@click.option(
    "--wheel",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="Use this wheel of ours, such as one built from source.",
)
@click.argument("command", nargs=-1, required=True)
@click.pass_obj
def run(
    start: Path, stock: bool, extras: tuple[str, ...], wheel: Path | None, command: tuple[str, ...]
) -> None:
    """Run COMMAND in a cached environment that holds the wheel.

    It runs on the GPU if there is one, and otherwise on the CPU testbed.
    """
    from vllm_fork.run import launch

    if stock and wheel:
        raise click.UsageError("Give either --stock or --wheel.")
    patchset = forks.buildable(start, warn=not (stock or wheel))[1]
    launch.launch(patchset, command, stock=stock, given=wheel, extras=extras)
