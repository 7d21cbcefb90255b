"""Compile single extensions with upstream's CMake."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from vllm_fork import storage
from vllm_fork.build.source import cmake
from vllm_fork.build.source.build_dir import BuildDir
from vllm_fork.errors import ForkError
from vllm_fork.text import encode

# Upstream's CMake looks for torch, and through it for CUDA, before it defines any target.
_WITHOUT_TORCH = {
    "torch/__init__.py": b"from types import SimpleNamespace\n"
    b"utils = SimpleNamespace(cmake_prefix_path=__path__[0])\n",
    "torch/TorchConfig.cmake": b"add_library(torch INTERFACE IMPORTED)\n",
}
# The linker lets an extension leave symbols undefined. The driver may be the toolkit's stub.
_LOAD = """
import ctypes, os, sys, torch
for library in sys.argv[1:]:
    try:
        ctypes.CDLL(library, os.RTLD_NOW)
    except OSError as error:
        sys.exit(f"error: {error}")
"""


def build_plain(directory: BuildDir, members: Mapping[str, str], jobs: int) -> dict[str, bytes]:
    """Compile extensions that need no torch, and return the binaries by their names in the wheel.

    `members` has that name for each extension.
    """
    stand_in = {"PYTHONPATH": str(write_torch_stub(directory).parent)}
    binaries = _compile(directory, members, jobs, {"VLLM_TARGET_DEVICE": "empty"}, stand_in)
    if binaries.keys() != set(members.values()):
        raise _unexpected(binaries, members, "Add --whole, to build all of the wheel.")
    return binaries


def build_for_cuda(
    directory: BuildDir, members: Mapping[str, str], jobs: int, script: str
) -> dict[str, bytes]:
    """Compile and load extensions, with `script` in place of upstream's top one.

    Upstream builds some only for certain GPUs, so the result may lack them.
    """
    (directory.tree / cmake.TOP).write_bytes(encode(script))
    settings = {
        "CMAKE_CUDA_COMPILER": f"{directory.variables['CUDA_HOME']}/bin/nvcc",
        "CMAKE_CUDA_COMPILER_LAUNCHER": _launcher(),
        "FETCHCONTENT_BASE_DIR": str(directory.tree / ".deps"),
        "VLLM_TARGET_DEVICE": "cuda",
    }
    binaries = _compile(directory, members, jobs, settings, {})
    if not binaries or not binaries.keys() <= set(members.values()):
        remedy = "Upstream builds some extensions only for certain GPUs: check --cuda-arch."
        raise _unexpected(binaries, members, remedy)
    cache = (directory.folder / "objects" / "CMakeCache.txt").read_text(errors="replace")
    driver = re.findall(r"(?m)^CUDA_cuda_driver_LIBRARY:\w+=(/.*)$", cache)
    libraries = [*driver, *(directory.folder / "installed" / name for name in binaries)]
    directory.run("Loading what was built", [directory.python, "-I", "-c", _LOAD, *libraries])
    return binaries


def write_torch_stub(directory: BuildDir) -> Path:
    """Write a package that passes for torch in upstream's CMake, and return its folder."""
    for path, content in _WITHOUT_TORCH.items():
        if not (directory.folder / "stand-in" / path).exists():
            storage.write(directory.folder / "stand-in" / path, content)
    return directory.folder / "stand-in" / "torch"


def _compile(
    directory: BuildDir,
    members: Mapping[str, str],
    jobs: int,
    settings: dict[str, str],
    variables: dict[str, str],
) -> dict[str, bytes]:
    objects, installed = directory.folder / "objects", directory.folder / "installed"
    storage.remove(installed)
    settings = settings | {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER_LAUNCHER": _launcher(),
        "VLLM_PYTHON_EXECUTABLE": str(directory.python),
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    options += os.environ.get("CMAKE_ARGS", "").split()  # As upstream's setup.py splits them.
    flags = f"'-ffile-prefix-map={directory.tree}=.' {os.environ.get('CXXFLAGS', '')}"
    configure = ["cmake", "-S", ".", "-B", str(objects), "-G", "Ninja", *options]
    directory.run("Configuring", configure, variables | {"CXXFLAGS": flags})
    compile_ = ["cmake", "--build", str(objects), f"-j{jobs}", "--target", *members]
    directory.run(f"Compiling {', '.join(members)}", compile_, variables)
    for name in members:
        install = ["cmake", "--install", str(objects), "--prefix", str(installed), "--strip"]
        directory.run(f"Collecting {name}", [*install, "--component", name])
    return {p.relative_to(installed).as_posix(): p.read_bytes() for p in installed.rglob("*.so")}


def _unexpected(built: Mapping[str, bytes], members: Mapping[str, str], remedy: str) -> ForkError:
    return ForkError(
        f"CMake made {', '.join(built) or 'nothing'}, not {', '.join(members.values())}.", remedy
    )


def _launcher() -> str:
    return shutil.which("ccache") or shutil.which("sccache") or ""
