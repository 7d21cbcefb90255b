"""Build the extensions that the patches reach where that is enough, and else all of the wheel."""

import hashlib
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import console, machine, storage
from vllm_fork.build import official, provenance, spliceability, wheel
from vllm_fork.build.source import (
    binaries,
    build_dir,
    cmake,
    extensions,
    inputs,
    pytorch,
    repositories,
)
from vllm_fork.build.source.build_dir import BuildDir
from vllm_fork.build.source.toolchain import Toolchain
from vllm_fork.build.wheel import Assembly
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import File
from vllm_fork.package_index.artifact import Artifact
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Patchset
from vllm_fork.series.stack import Stack

CUDA = "cuda"
_GIB_PER_CUDA_JOB = 8  # CUTLASS takes that much.
_RUST_INPUTS = re.compile(r"(rust|\.cargo)/|rust-toolchain|Cargo\.|tools/build_rust\.py")
_RUST_PROGRAM = "vllm/vllm-rs"


@dataclass(frozen=True)
class SourceOptions:
    whole: bool = False
    device: str = CUDA
    cuda_architectures: str | None = None
    jobs: int | None = None
    sources: Path | None = None
    torch: Path | None = None
    keep_others: bool = False
    """Whether older wheels stay in the output folder."""


class _NeedsWhole(Exception):
    """Splicing extensions into the official wheel is not enough, for the reason given."""


def build(patchset: Patchset, folder: Path, architecture: str, options: SourceOptions) -> Path:
    """Build the wheel from source into `folder`, and return its path."""
    if architecture != platform.machine() or platform.system() != "Linux":
        raise ForkError(f"A build from source for {architecture} must run on {architecture} Linux.")
    stacks = wheel.apply(patchset)
    try:
        return _build_extensions(patchset, stacks, folder, options)
    except _NeedsWhole as reason:
        if _has_a_base_wheel(patchset):
            raise ForkError(
                f"All of the wheel must be built, since {reason}.",
                "That leaves nothing to take from --base-wheel. Build without it, and choose "
                "the CUDA with CUDA_HOME and --torch.",
            ) from None
        console.say(f"All of the wheel is built, since {reason}.")
    return _build_whole(patchset, stacks, folder, options)


def _build_extensions(
    patchset: Patchset, stacks: dict[str, Stack], folder: Path, options: SourceOptions
) -> Path:
    vllm = stacks[VLLM]
    if options.whole or options.device != CUDA:
        raise _NeedsWhole("--whole or --device asks for it")
    compiled = spliceability.compiled_inputs(vllm.changes)
    reach = inputs.trace(vllm, compiled)
    if reach.unplaced:
        path = reach.unplaced[0]
        raise _NeedsWhole(f"the change to {path} (in {vllm.blame(path)}) may reach any of it")
    if not reach.extensions:
        raise _NeedsWhole("the series changes no extension")
    with official.open_wheel(_find_base(patchset)) as base:
        others = [change for change in vllm.changes if change.path not in compiled]
        if refusals := spliceability.refusals(vllm, others, base):
            raise _NeedsWhole(" ".join(refusals[0]))
        if not (members := binaries.members(base, reach.extensions)):
            raise _NeedsWhole("the official one has none of the extensions that the series changes")
        provenance.verify(base, vllm.repository, vllm.pin)
        assembly = Assembly(patchset, stacks, base, options.keep_others)
        if members.keys() <= reach.plain:
            mode, compiled_files = _compile_plain(assembly, members, options)
        else:
            mode, compiled_files = _compile_for_cuda(assembly, members, options)
        files: dict[str, File | None] = {}
        for name in members.values():
            files[name] = (
                File(compiled_files[name], base.is_executable(name))
                if name in compiled_files
                else None
            )
            if name not in compiled_files:
                console.warn(f"{name} is left out: it is stale, and is not built for these GPUs.")
        return assembly.write(
            folder, mode, files, binaries.tags(base.tags, compiled_files.values())
        )


def _has_a_base_wheel(patchset: Patchset) -> bool:
    return bool(patchset.config.variant and patchset.config.variant.base_wheel)


def _find_base(patchset: Patchset) -> Artifact:
    try:
        return official.base_artifact(patchset.config, platform.machine())
    except ForkError as error:
        if _has_a_base_wheel(patchset):
            raise
        raise _NeedsWhole(f"there is none to splice into: {error.cause.rstrip('.')}") from None


def _compile_plain(
    assembly: Assembly, members: dict[str, str], options: SourceOptions
) -> tuple[str, dict[str, bytes]]:
    """Return the build's mode and its binaries."""
    if options.cuda_architectures:
        raise _NeedsWhole("--cuda-arch is given and the series reaches no CUDA code")
    console.say(f"The series reaches no compiled code but {', '.join(members)}.")
    vllm, toolchain = assembly.stacks[VLLM], Toolchain()
    toolchain.check_cxx(cmake.read_scripts(vllm.repository, vllm.tip)[cmake.TOP], for_cuda=False)
    toolchain.check_disk(2)
    toolchain.require()
    wheel.check_sources(assembly.patchset, assembly.stacks)
    mode = f"extensions: {'; '.join(toolchain.versions)}"
    with build_dir.open_build_dir(vllm, mode, toolchain.variables) as directory:
        directory.install(only=("cmake", "ninja"))
        built = extensions.build_plain(directory, members, options.jobs or machine.jobs(1))
    return _mode_with_digest(mode, toolchain, built), built


def _compile_for_cuda(
    assembly: Assembly, members: dict[str, str], options: SourceOptions
) -> tuple[str, dict[str, bytes]]:
    """Return the build's mode and its binaries."""
    vllm, base, toolchain = assembly.stacks[VLLM], assembly.base, _toolchain(options)
    if not (theirs := binaries.cuda_build(base)):
        raise ForkError(
            f"{base.path.name} is not for CUDA, so {', '.join(members)} cannot be built for it.",
            "Only plain C++ extensions can be spliced into such a wheel.",
        )
    toolchain.check_cuda(options.cuda_architectures)
    if lacking := [
        architecture for architecture in toolchain.architectures if not theirs.runs_on(architecture)
    ]:
        raise _NeedsWhole(f"the official one has no kernels for {', '.join(lacking)}")
    console.say(f"The series reaches no compiled code but {', '.join(members)}.")
    if toolchain.cuda_major not in (None, theirs.major):
        toolchain.problems.append(
            f"nvcc is of CUDA {toolchain.cuda_major}, but {base.path.name} is for CUDA "
            f"{theirs.major}; name such a toolkit in CUDA_HOME, or another wheel with --base-wheel"
        )
    scripts = cmake.trim(cmake.read_scripts(vllm.repository, vllm.tip), list(members))
    requirements = base.metadata.get_all("Requires-Dist", [])
    toolchain.check_cxx(scripts[cmake.TOP], for_cuda=True)
    toolchain.check_torch(requirements)
    toolchain.check_disk(5 if toolchain.torch else 15)
    repositories.check(vllm, scripts, options.sources, toolchain)
    toolchain.require()
    wheel.check_sources(assembly.patchset, assembly.stacks)

    mode = f"extensions for {CUDA}: {'; '.join(toolchain.versions)}"
    jobs = options.jobs or machine.jobs(_GIB_PER_CUDA_JOB)
    with build_dir.open_build_dir(vllm, mode, toolchain.variables) as directory:
        directory.install(("cmake", "ninja", "jinja2", "torch"), toolchain.torch)
        _require_a_fitting_torch(directory, toolchain, requirements)
        built = extensions.build_for_cuda(directory, members, jobs, scripts[cmake.TOP])
    return _mode_with_digest(mode, toolchain, built), built


def _build_whole(
    patchset: Patchset, stacks: dict[str, Stack], folder: Path, options: SourceOptions
) -> Path:
    vllm, toolchain, for_cuda = stacks[VLLM], _toolchain(options), options.device == CUDA
    scripts = cmake.read_scripts(vllm.repository, vllm.tip)
    if vllm.pin.version is None:
        toolchain.problems.append("the pin is a commit, so give it a `version` in fork.toml")
    toolchain.check_cxx(scripts.get(cmake.TOP, ""), for_cuda)
    toolchain.check_disk(40 if for_cuda else 2)
    if for_cuda:
        toolchain.check_cuda(options.cuda_architectures)
        repositories.check(vllm, scripts, options.sources, toolchain)
    if toolchain.torch:
        toolchain.check_torch(build_dir.requirements(vllm))
    has_rust = platform.machine() in vllm.pin.wheels and not any(
        _RUST_INPUTS.match(change.path) for change in vllm.changes
    )
    if not has_rust:
        toolchain.check_rust()
    toolchain.require()
    wheel.check_sources(patchset, stacks)

    mode = f"source for {options.device}: {'; '.join(toolchain.versions)}"
    jobs = options.jobs or machine.jobs(_GIB_PER_CUDA_JOB if for_cuda else 2)
    with build_dir.open_build_dir(vllm, mode, toolchain.variables) as directory:
        directory.install(torch=toolchain.torch)
        if for_cuda:
            _require_a_fitting_torch(directory, toolchain, [])
        if has_rust:
            _reuse_the_rust_program(directory)
        output = directory.folder / "wheel"
        storage.remove(output)
        plain = (
            {}
            if for_cuda
            else {"CMAKE_ARGS": f"-DTorch_DIR={extensions.write_torch_stub(directory)}"}
        )
        directory.run(
            f"Building {vllm.pin} for {options.device}, with {console.count(jobs, 'job')}",
            [directory.python, "setup.py", "bdist_wheel", "--py-limited-api=cp38", "-d", output],
            {
                **plain,
                "CMAKE_BUILD_TYPE": "Release",
                "MAX_JOBS": str(jobs),
                "NVCC_THREADS": "1",
                "VLLM_TARGET_DEVICE": options.device,
                "VLLM_VERSION_OVERRIDE": str(vllm.pin.version),
            },
        )
        (wheel_path,) = output.glob("*.whl")
        with official.open_file(wheel_path, None) as base:
            listing = {wheel_path.name: base.read(f"{base.dist_info}/RECORD")}
            mode = _mode_with_digest(mode, toolchain, listing)
            return Assembly(patchset, stacks, base, options.keep_others).write(folder, mode)


def _toolchain(options: SourceOptions) -> Toolchain:
    return Toolchain(torch=pytorch.find(options.torch) if options.torch else None)


def _mode_with_digest(mode: str, toolchain: Toolchain, output: dict[str, bytes]) -> str:
    """Return the mode with a checksum of the settings and of what was built.

    The version covers the mode. No list of settings alone could keep it from naming two binaries,
    since a header, a library or a compiler's wrapper may change too.
    """
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in output.items()}
    return (
        f"{mode}; output {storage.key(sorted(toolchain.variables.items()), sorted(sums.items()))}"
    )


def _require_a_fitting_torch(
    directory: BuildDir, toolchain: Toolchain, requirements: list[str]
) -> None:
    """Which CUDA the index's torch is for is known only once it is installed."""
    if problems := pytorch.find(directory.python).mismatches(requirements, toolchain.cuda_major):
        raise ForkError(
            f"The torch that upstream's build installs does not fit:{itemize(problems)}",
            "Name another with --torch, or another toolkit in CUDA_HOME. Nothing was compiled.",
        )


def _reuse_the_rust_program(directory: BuildDir) -> None:
    """Its sources are unchanged, and upstream's build skips cargo when it finds the program."""
    applied = directory.applied
    with official.open_wheel(official.resolve_artifact(applied.pin, platform.machine())) as base:
        provenance.verify(base, applied.repository, applied.pin)
        for name in base.members:
            if name == _RUST_PROGRAM or re.fullmatch(r"vllm/_rust_[^/]*\.so", name):
                (directory.tree / name).write_bytes(base.read(name))
                (directory.tree / name).chmod(0o755)
