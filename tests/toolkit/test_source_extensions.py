"""One CUDA extension, built alone and spliced in.

CMake, Ninja, the linker and the loader are real. A script stands in for nvcc, two files for
torch, and C++ for the kernels.
"""

import ctypes
import json
import platform
import shutil
import struct
import sys
import venv
from pathlib import Path

import pytest

import miniature
from sandbox import members, snapshot, write

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("cmake") and shutil.which("ninja")), reason="needs CMake and Ninja"
    ),
]

CMAKE = """\
cmake_minimum_required(VERSION 3.20)
project(miniature LANGUAGES CXX)
execute_process(COMMAND ${VLLM_PYTHON_EXECUTABLE} -Bc "import torch" COMMAND_ERROR_IS_FATAL ANY)
function(define_extension_target NAME)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" LANGUAGE SOURCES)
  add_library(${NAME} MODULE ${ARG_SOURCES})
  set_target_properties(${NAME} PROPERTIES PREFIX "" SUFFIX .abi3.so)
  target_include_directories(${NAME} PRIVATE $ENV{VLLM_CUTLASS_SRC_DIR})
  install(TARGETS ${NAME} LIBRARY DESTINATION vllm COMPONENT ${NAME})
endfunction()
if (DEFINED ENV{VLLM_CUTLASS_SRC_DIR})
else()
  FetchContent_Declare(cutlass GIT_REPOSITORY file:///absent/cutlass.git)
endif()
define_extension_target(_C LANGUAGE CUDA SOURCES csrc/dense.cpp)
if (NOT HAS_GENERATED)
  file(WRITE ${CMAKE_CURRENT_SOURCE_DIR}/csrc/moe/kernel_1.cpp "int generated() { return 100; }")
  set(HAS_GENERATED ON CACHE BOOL "")
endif()
file(GLOB GENERATED csrc/moe/kernel_*.cpp)
define_extension_target(_moe_C LANGUAGE CUDA SOURCES csrc/moe/ops.cpp ${GENERATED})
if ($ENV{TORCH_CUDA_ARCH_LIST} STREQUAL 9.0)
  define_extension_target(_hopper_C LANGUAGE CUDA SOURCES csrc/hopper.cpp)
else()
  add_custom_target(_hopper_C)
endif()
if (CMAKE_CXX_COMPILER_VERSION VERSION_LESS 99)
  message(FATAL_ERROR "The attention kernels need a newer compiler")
endif()
include(cmake/external_projects/attention.cmake)
"""
OPS = """\
#include <cutlass.h>
#include "../shared.h"
int generated();
extern "C" int op() { return generated() + CUTLASS + SHARED; }
"""
SOURCES = {
    "CMakeLists.txt": CMAKE,
    "cmake/external_projects/attention.cmake": """\
if (DEFINED ENV{ATTENTION_SRC_DIR})
endif()
FetchContent_Declare(attention GIT_REPOSITORY file:///absent/attention.git)
""",
    "csrc/dense.cpp": "#error This extension is not touched.\n",
    "csrc/hopper.cpp": '#include "shared.h"\n',
    "csrc/moe/ops.cpp": OPS,
    "csrc/shared.h": "#define SHARED 1\n",
}
NVCC = """#!/bin/sh
case $1 in
--version) echo 'Cuda compilation tools, release {0}.0, V{0}.0.1';;
--list-gpu-arch) echo compute_75 compute_80 compute_86 compute_90;;
esac
"""
MOE, HOPPER = "vllm/_moe_C.abi3.so", "vllm/_hopper_C.abi3.so"


class Binary(bytes):
    def encode(self):
        return self


def kernels(runtime, *architectures):
    """A library that needs this runtime, with a fat binary as nvcc lays it out."""
    images = b"".join(struct.pack("<HHIQ12xI32x8x", 2, 257, 64, 8, a) for a in architectures)
    header = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(images))
    return Binary(b"\0%b\0%b%b" % (runtime, header, images))


def official_wheel(runtime, version):
    binaries = {"vllm/_C.abi3.so": kernels(runtime, 80, 90), MOE: "stock", HOPPER: "stock"}
    return miniature.official_wheel(binaries, architecture=platform.machine(), version=version)


def release(fork, version, sources):
    fork.release(version, sources)
    name = f"vllm-{version}-cp38-abi3-manylinux_2_28_{platform.machine()}.whl"
    fork.index.files[name] = official_wheel(b"libcudart.so.13", version)


def install_torch(folder, version="2.14.0+cu130", cuda="13.0"):
    venv.create(folder, symlinks=True)
    facts = f"__version__ = {version!r}\ncuda = {cuda!r}\ngit_version = 'abc'\n"
    (packages,) = folder.glob("lib/*/site-packages")
    write(packages, {"torch/__init__.py": "", "torch/version.py": facts})
    return folder


@pytest.fixture
def options(fork):
    """Make the fork one of a vLLM with extensions, and return the options that build one."""
    release(fork, "1.1.0", SOURCES)
    fork.commit("Release", SOURCES, cwd=fork.source())
    fork.run("rebase")
    fork.install_program("nvcc", NVCC.format(13))
    write(fork.folder, {"copies/cutlass/cutlass.h": "#define CUTLASS 20\n"})
    copies, torch = fork.folder / "copies", install_torch(fork.folder / "env")
    return ("--from-source", "--cuda-arch", "8.6", "--sources", copies, "--torch", torch)


def call_op(wheel):
    library = wheel.parent.with_name(f"{wheel.stem}.so")
    library.write_bytes(members(wheel)[MOE])
    return ctypes.CDLL(str(library)).op()


def test_only_what_is_stale_is_built_and_nothing_stale_ships(fork, options):
    stock, environment = members(fork.build()), snapshot(fork.folder / "env")
    fork.add_patch("op", {"csrc/moe/ops.cpp": OPS.replace("SHARED;", "SHARED + 3;")})

    first = fork.build(*options)

    assert call_op(first) == 124
    ours = members(first)
    changed = {name for name in stock | ours if stock.get(name) != ours.get(name)}
    assert {name for name in changed if "dist-info" not in name} == {MOE, "vllm/_version.py"}
    mode = json.loads(ours["dist-info/fork-manifest.json"])["build"]["mode"]
    assert "; 8.6;" in mode
    assert "torch 2.14.0+cu130 (abc) for CUDA 13.0" in mode
    assert all(name.endswith(".pyc") for name in snapshot(fork.folder / "env").keys() - environment)

    # The same folder is used again, so the generated kernel has to be generated again.
    fork.add_patch("header", {"csrc/shared.h": "#define SHARED 2\n"})
    result = fork.run("build", *options)
    second = Path(result.stdout.strip())
    assert call_op(second) == 125
    assert HOPPER not in members(second)
    assert HOPPER.encode() not in members(second)["dist-info/RECORD"]
    assert f"{HOPPER} is left out" in result.stderr
    assert len(list((fork.cache / "source-builds").glob("*/tree"))) == 1

    fork.add_patch("typo", {"csrc/moe/ops.cpp": OPS.replace("generated", "misspelt")})
    assert "undefined symbol: _Z8misspeltv" in fork.fails("build", *options)
    assert list(second.parent.glob("*.whl")) == [second]


def test_an_extension_that_is_not_for_these_gpus_is_an_error(fork, options):
    fork.add_patch("hopper", {"csrc/hopper.cpp": "// ours\n"})
    assert f"CMake made nothing, not {HOPPER}" in fork.fails("build", *options)


def test_what_does_not_fit_the_official_wheel_is_named_first(fork, options):
    fork.add_patch("op", {"csrc/moe/ops.cpp": OPS + "// ours\n"})
    older = install_torch(fork.folder / "older", "2.13.0+cpu", None)
    message = fork.fails("build", "--from-source", "--cuda-arch", "8.0", "--torch", older)
    assert "the wheel is for torch==2.14.0, not 2.13.0+cpu" in message
    assert "torch 2.13.0+cpu is not for CUDA" in message
    assert "cutlass.git cannot be reached" in message
    assert "attention" not in message
    assert "GCC" not in message

    result = fork.run("build", *options, "--cuda-arch", "7.5,9.0a", status=2)
    assert (
        "All of the wheel is built, since the official one has no kernels for 7.5." in result.stderr
    )
    assert "attention.git cannot be reached" in result.stderr

    fork.install_program("nvcc", NVCC.format(12))
    message = fork.fails("build", *options)
    assert "whl is for CUDA 13" in message
    assert "nvcc is of CUDA 12, but torch 2.14.0+cu130 is for CUDA 13.0" in message

    venv.create(fork.folder / "bare", symlinks=True)
    assert "torch is not installed" in fork.fails(
        "build", *options, "--torch", fork.folder / "bare"
    )
    for other in (fork.folder, fork.root / ".gitignore", shutil.which("true")):
        assert "is not a Python" in fork.fails("build", *options, "--torch", other)
    fork.run("build", "--torch", sys.executable, status=2)
    assert not (fork.cache / "source-builds").exists()


def test_a_base_wheel_decides_the_cuda_and_is_never_ignored(fork, options):
    fork.add_patch("op", {"csrc/moe/ops.cpp": OPS.replace("SHARED;", "SHARED + 4;")})
    base = fork.folder / f"vllm-1.1.0+cu129-cp38-abi3-manylinux_2_28_{platform.machine()}.whl"
    base.write_bytes(official_wheel(b"libcudart.so.12", "1.1.0+cu129"))
    options += ("--base-wheel", base)
    assert f"{base.name} is for CUDA 12" in fork.fails("build", *options)
    assert "nothing to take from --base-wheel" in fork.fails("build", *options, "--whole")

    fork.install_program("nvcc", NVCC.format(12))
    torch = install_torch(fork.folder / "cu129", "2.14.0+cu129", "12.9")
    wheel = fork.build(*options, "--torch", torch / "bin/python")

    assert call_op(wheel) == 125
    assert ".base.cu129." in wheel.name
    assert b"libcudart.so.12" in members(wheel)["vllm/_C.abi3.so"]


def test_a_variant_compiles_what_its_own_patches_and_release_call_for(fork, options):
    fork.add_patch("op", {"csrc/moe/ops.cpp": OPS.replace("SHARED;", "SHARED + 5;")})
    fork.add_patch("dense", {"csrc/dense.cpp": "#error Not chosen.\n"})
    with (fork.patchset / "fork.toml").open("a") as config:
        config.write('[features.op]\npatches = ["op.patch"]\n')
        config.write('[features.dense]\npatches = ["dense.patch"]\n')
    release(fork, "1.2.0", SOURCES | {"csrc/shared.h": "#define SHARED 1001\n"})

    wheel = fork.build(*options, "--for", "1.2.0", "--only", "op")

    assert wheel.name.startswith("vllm-1.2.0+")
    assert call_op(wheel) == 1126
