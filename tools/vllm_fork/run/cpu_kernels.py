"""Compile upstream's CPU kernels, which the CUDA wheel lacks, into one library for the testbed."""

import re
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from vllm_fork import console, machine, process, storage
from vllm_fork.build.source import toolchain
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.process import CommandFailed
from vllm_fork.run.environment import Environment
from vllm_fork.sync import store
from vllm_fork.text import decode

_LIBRARY = "kernels.so"
_HEADERS = Path(sysconfig.get_path("include"))
_CMAKE = "cmake/cpu_extension.cmake"
_GENERATOR = "csrc/cpu/generate_cpu_attn_dispatch.py"
_WITHOUT_ONEDNN = Path(__file__).with_name("without_onednn.cpp")
_NEEDS_ONEDNN = "csrc/cpu/dnnl_kernels.cpp"
# The testbed compiles for AVX2, and adds the model runner that upstream builds for plain CPUs.
_SOURCE_LISTS = ("VLLM_EXT_SRC_AVX2", "VLLM_EXT_SRC")
_LOAD = """
import ctypes, sys, torch
try:
    ctypes.CDLL(sys.argv[1])
except OSError as error:
    sys.exit(str(error))
"""
_FLAGS = (
    *("-std=gnu++20", "-O1", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"),
    *("-DNDEBUG", "-DPy_LIMITED_API=3", "-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED"),
    "-DVLLM_STANDALONE_CPU_MRV2",  # The ops of upstream's model runner that needs no Triton.
)


def ensure_library(environment: Environment, pin: Pin) -> Path:
    """Compile the kernels unless the cache has them, and return the library's path.

    They are built from the pristine pin, once for each pin and torch, and both wheels share them.
    """
    torch = [path.name for path in environment.site_packages.glob("torch-*.dist-info")]
    name = storage.key(pin.commit, torch, _SOURCE_LISTS, _FLAGS, _WITHOUT_ONEDNN.read_bytes())
    folder = storage.hold(storage.cache("testbed") / f"kernels-{name}")
    with storage.locked(folder):
        if not folder.exists():
            with storage.staged(folder) as draft:
                _build(draft, environment, pin)
                _require_loading(draft / _LIBRARY, environment, pin)
    return folder / _LIBRARY


def find_compiler() -> list[str]:
    """Return the C++ compiler's command. Raise if it or Python's headers are missing."""
    compiler = toolchain.cxx_command()
    if not shutil.which(compiler[0]):
        raise ForkError(f"The CPU testbed needs {compiler[0]}.", "Install g++ 12 or newer.")
    if not (_HEADERS / "Python.h").exists():
        raise ForkError(
            f"The CPU testbed needs Python's headers, and {_HEADERS} has none.",
            "Install them (python3-dev on Debian and Ubuntu).",
        )
    return compiler


def _build(folder: Path, environment: Environment, pin: Pin) -> None:
    compiler = find_compiler()
    work, torch = folder / "work", environment.site_packages / "torch"
    sources = [*_extract(store.ensure(pin), pin, work), str(_WITHOUT_ONEDNN)]
    includes = [_HEADERS, torch / "include", torch / "include/torch/csrc/api/include"]
    compile_ = [*compiler, *_FLAGS, "-Icsrc", *(f"-isystem{path}" for path in includes)]
    objects = {source: f"{number}.o" for number, source in enumerate(sources)}

    def run(*command: str) -> None:
        process.run(command, cwd=work)

    title = "Compiling upstream's CPU kernels for the testbed (a few minutes, once)"
    pool = ThreadPoolExecutor(machine.jobs(gibibytes_each=3))
    try:
        with console.progress(title, len(sources) + 1) as advance:
            process.run([sys.executable, work / _GENERATOR], cwd=(work / _GENERATOR).parent)
            # Nearly every source starts by parsing torch's headers, so do that once.
            (work / "torch.h").write_text("#include <torch/all.h>\n")
            run(*compile_, "-x", "c++-header", "torch.h", "-o", "torch.h.gch")
            advance(1)
            for job in as_completed(
                pool.submit(run, *compile_, "-include", "torch.h", "-c", source, "-o", output)
                for source, output in objects.items()
            ):
                job.result()
                advance(1)
            libraries = [f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
            run(*compiler, "-shared", "-fopenmp", *objects.values(), *libraries, f"-o../{_LIBRARY}")
    except CommandFailed as failure:
        raise ForkError(
            f"Cannot compile the CPU kernels of {pin} for the testbed:{failure.tail}",
            "It needs g++ 12 or newer; set CXX to choose a compiler.",
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
    storage.remove(work)


def _require_loading(library: Path, environment: Environment, pin: Pin) -> None:
    """The linker leaves undefined symbols to the loader, so only a load shows one."""
    try:
        process.run([environment.python, "-I", "-c", _LOAD, library], env=environment.variables())
    except CommandFailed as failure:
        raise ForkError(
            f"The CPU kernels of {pin} compile for the testbed, but do not load:{failure.tail}",
            "Upgrade vllm-fork, or use a machine with a GPU.",
        ) from None


def _extract(repository: Repository, pin: Pin, folder: Path) -> list[str]:
    """Write out `csrc/`, and return the sources to compile."""
    sources = _listed_sources(decode(repository.read(pin.commit, _CMAKE) or b""))
    entries = repository.entries(pin.commit, "csrc")
    if not sources or _GENERATOR not in entries:
        raise ForkError(f"The CPU testbed does not know how to build the CPU kernels of {pin}.")
    contents = repository.blobs(entry.id for entry in entries.values())
    for path, content in zip(entries, contents, strict=True):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return sorted(sources, key=lambda path: ("attn" not in path, path))  # The slowest starts first.


def _listed_sources(cmake: str) -> set[str]:
    """Return the files in the first definition of each list. Later ones are for other CPUs."""
    code = re.sub("#.*", "", cmake)
    sources = set()
    for name in _SOURCE_LISTS:
        if definition := re.search(rf"\bset\({name}\s([^)]*)\)", code):
            sources.update(re.findall(r"csrc/[\w/.-]+\.cpp", definition[1]))
    return sources - {_NEEDS_ONEDNN}
