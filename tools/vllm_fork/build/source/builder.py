"""Build a plain extension alone where that is enough, and else all of the wheel."""

import hashlib
import json
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import console, machine, process, storage
from vllm_fork.build import official, provenance, spliceability, wheel
from vllm_fork.build.source import build_dir, extensions, repositories
from vllm_fork.build.source.build_dir import BuildDir
from vllm_fork.build.source.toolchain import Toolchain
from vllm_fork.build.wheel import Assembly
from vllm_fork.errors import ForkError
from vllm_fork.filetree import File
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Patchset
from vllm_fork.series.stack import Stack

CUDA = "cuda"
_RUST_INPUTS = re.compile(r"(rust|\.cargo)/|rust-toolchain|Cargo\.|tools/build_rust\.py")
_RUST_PROGRAM = "vllm/vllm-rs"


@dataclass(frozen=True)
class SourceOptions:
    whole: bool = False
    device: str = CUDA
    cuda_architectures: str | None = None
    jobs: int | None = None
    sources: Path | None = None


def build(patchset: Patchset, folder: Path, architecture: str, options: SourceOptions) -> Path:
    """Build the wheel from source into `folder`, and return its path."""
    if architecture != platform.machine() or platform.system() != "Linux":
        raise ForkError(f"A build from source for {architecture} must run on {architecture} Linux.")
    stacks = wheel.apply(patchset)
    vllm = stacks[VLLM]
    refused = spliceability.compiled_inputs(vllm.changes)
    may_splice = options.device == CUDA and not (options.whole or options.cuda_architectures)
    if may_splice and (names := extensions.covering(vllm, refused)):
        with official.open_wheel(official.resolve_artifact(vllm.pin, architecture)) as base:
            if not spliceability.refusals(
                vllm, [c for c in vllm.changes if c.path not in refused], base
            ):
                provenance.verify(base, vllm.repository, vllm.pin)
                return _build_extensions(Assembly(patchset, stacks, base), names, folder, options)
    return _build_whole(patchset, stacks, folder, options)


def _build_extensions(
    assembly: Assembly, names: list[str], folder: Path, options: SourceOptions
) -> Path:
    console.say(f"The series reaches no compiled code but {', '.join(names)}.")
    toolchain = Toolchain()
    toolchain.check_cxx(assembly.stacks[VLLM].read("CMakeLists.txt")[1] or b"", for_cuda=False)
    toolchain.check_disk(2)
    toolchain.require()
    wheel.check_sources(assembly.patchset, assembly.stacks)
    mode = f"extensions: {'; '.join(toolchain.versions)}"
    with build_dir.open_build_dir(assembly.stacks[VLLM], mode, toolchain.variables) as directory:
        compiled = extensions.build(
            directory, names, options.jobs or machine.jobs(1), assembly.base
        )
    mode = _naming_its_output(mode, toolchain, compiled)
    return assembly.write(folder, mode, compiled, extensions.tags(assembly.base.tags, compiled))


def _build_whole(
    patchset: Patchset, stacks: dict[str, Stack], folder: Path, options: SourceOptions
) -> Path:
    vllm, toolchain, for_cuda = stacks[VLLM], Toolchain(), options.device == CUDA
    if vllm.pin.version is None:
        toolchain.problems.append("the pin is a commit, so give it a `version` in fork.toml")
    toolchain.check_cxx(vllm.read("CMakeLists.txt")[1] or b"", for_cuda)
    toolchain.check_disk(40 if for_cuda else 2)
    if for_cuda:
        toolchain.check_cuda(options.cuda_architectures)
        repositories.check(vllm, options.sources, toolchain)
    has_rust = platform.machine() in vllm.pin.wheels and not any(
        _RUST_INPUTS.match(change.path) for change in vllm.changes
    )
    if not has_rust:
        toolchain.check_rust()
    toolchain.require()
    wheel.check_sources(patchset, stacks)

    mode = f"source for {options.device}: {'; '.join(toolchain.versions)}"
    jobs = options.jobs or machine.jobs(8 if for_cuda else 2)  # CUTLASS takes that much.
    with build_dir.open_build_dir(vllm, mode, toolchain.variables) as directory:
        directory.install()
        _require_the_same_cuda(directory, toolchain)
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
        (made,) = output.glob("*.whl")
        with official.open_file(made, None) as base:
            listing = {made.name: File(base.read(f"{base.dist_info}/RECORD"))}
            mode = _naming_its_output(mode, toolchain, listing)
            return Assembly(patchset, stacks, base).write(folder, mode)


def _naming_its_output(mode: str, toolchain: Toolchain, output: dict[str, File]) -> str:
    """Return the mode with a checksum of the settings and of what was built.

    The version covers the mode. No list of settings alone could keep it from naming two binaries,
    since a header, a library or a compiler's wrapper may change too.
    """
    sums = {name: hashlib.sha256(file.content).hexdigest() for name, file in output.items()}
    return (
        f"{mode}; output {storage.key(sorted(toolchain.variables.items()), sorted(sums.items()))}"
    )


def _require_the_same_cuda(directory: BuildDir, toolchain: Toolchain) -> None:
    if toolchain.cuda_major:
        ask = "import json, torch; print(json.dumps(torch.version.cuda))"
        torchs = json.loads(process.run([directory.python, "-c", ask]).splitlines()[-1])
        if str(torchs).partition(".")[0] != toolchain.cuda_major:
            raise ForkError(
                f"nvcc is of CUDA {toolchain.cuda_major}, but upstream's torch is for {torchs}.",
                "Name a toolkit of that major version in CUDA_HOME. Nothing was compiled.",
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
