"""What `build --from-source` settles before it compiles. A script stands in for nvcc."""

import platform
import shutil

import pytest

import miniature
from sandbox import write
from vllm_fork.build.source import binaries
from vllm_fork.build.source.toolchain import Toolchain

pytestmark = pytest.mark.slow

CMAKE = """\
set(PLAIN_SRC "csrc/plain.cpp")
define_extension_target(plain LANGUAGE CXX SOURCES ${PLAIN_SRC})
define_extension_target(tensors LANGUAGE CXX SOURCES csrc/tensors.cpp)
return()
define_extension_target(kernels LANGUAGE CUDA SOURCES csrc/ops.cu)
if (CMAKE_CXX_COMPILER_VERSION VERSION_LESS 99)
if (DEFINED ENV{VLLM_CUTLASS_SRC_DIR})
FetchContent_Declare(cutlass GIT_REPOSITORY file:///absent/cutlass.git)
"""
SOURCES = {
    "CMakeLists.txt": CMAKE,
    "csrc/plain.cpp": '#include "own.h"\n#include "shared.h"\n',
    "csrc/own.h": "",
    "csrc/shared.h": "",
    "csrc/tensors.cpp": "#include <torch/all.h>\n",
    "csrc/ops.cu": '#include "shared.h"\n',
}
NVCC = """#!/bin/sh
case $1 in
--version) echo 'Cuda compilation tools, release 13.0, V13.0.1';;
--list-gpu-arch) echo compute_80 compute_120;;
esac
"""


@pytest.fixture
def compiled(fork):
    fork.release("1.1.0", SOURCES)
    machine = platform.machine()
    fork.index.files[f"vllm-1.1.0-cp38-abi3-manylinux_2_28_{machine}.whl"] = (
        miniature.official_wheel(
            {"vllm/plain.abi3.so": "", "vllm/kernels.abi3.so": ""},
            architecture=machine,
            version="1.1.0",
        )
    )
    fork.commit("Release", SOURCES, cwd=fork.source())
    fork.run("rebase")
    return fork


@pytest.mark.parametrize(
    ("paths", "plan"),
    [
        (["csrc/plain.cpp", "csrc/own.h", "vllm/cli.py"], "no compiled code but plain."),
        (["csrc/tensors.cpp"], "since the official one has none of the extensions"),
        (["csrc/plain.cpp", "csrc/new.cu"], "since the change to csrc/new.cu (in ours.patch)"),
        (["csrc/plain.cpp", "MANIFEST.in"], "since MANIFEST.in decides"),
        (["vllm/cli.py"], "since the series changes no extension"),
    ],
)
def test_an_extension_is_built_alone_only_if_nothing_else_is_stale(compiled, paths, plan):
    compiled.add_patch("ours", {path: SOURCES.get(path, "") + "// ours\n" for path in paths})
    result = compiled.run("build", "--from-source", env={"CXX": "absent-c++"}, status=2)
    assert plan in result.stderr
    assert "absent-c++ cannot be run" in result.stderr


def test_kernels_are_not_spliced_into_a_wheel_that_is_not_for_cuda(compiled):
    compiled.add_patch("ours", {"csrc/shared.h": "// ours\n"})
    assert "is not for CUDA, so kernels, plain cannot" in compiled.fails("build", "--from-source")


def test_every_problem_is_named_before_anything_is_compiled(compiled):
    compiled.install_program("nvcc", NVCC)
    compiled.install_program("cargo", "#!/bin/sh\nexit 1\n")
    compiled.install_program("nvidia-smi", "#!/bin/sh\nexit 1\n")
    compiled.add_patch("rust", {"rust/main.rs": "// ours\n"})
    message = compiled.fails("build", "--from-source", "--cuda-arch", "12.0a,6.1")
    assert "nvcc cannot build for 6.1; it knows 8.0, 12.0" in message
    assert "for 12.0a" not in message
    assert "file:///absent/cutlass.git cannot be reached" in message
    assert "upstream needs GCC 99" in message
    assert "cargo cannot be run" in message

    write(compiled.folder, {"copies/cutlass/CMakeLists.txt": "", "copies/cutlas/x": ""})
    message = compiled.fails("build", "--from-source", "--sources", compiled.folder / "copies")
    assert "cannot be reached" not in message
    assert "cutlas is none of cutlass" in message
    assert "--cuda-arch" in message
    assert "absent/bin/nvcc" in compiled.fails(
        "build", "--from-source", env={"CUDA_HOME": "absent"}
    )
    assert not (compiled.cache / "source-builds").exists()
    compiled.run("build", "--jobs", "2", status=2)


@pytest.mark.parametrize(("needed", "tag"), [(b"17", "2_28"), (b"34", "2_34")])
def test_the_tag_promises_no_older_glibc_than_a_new_binary_needs(needed, tag):
    files = [b"\0GLIBC_2.2.5\0GLIBC_2.%b\0" % needed]
    assert binaries.tags("cp38-abi3-manylinux_2_28_x86_64", files).endswith(f"{tag}_x86_64")


def test_python_that_does_not_compile_is_refused_before_any_compiler_runs(compiled):
    compiled.add_patch("ours", {"csrc/own.h": "// ours\n", "vllm/cli.py": "def main(:\n"})
    assert "vllm/cli.py, line 1" in compiled.fails("build", "--from-source")
    assert not (compiled.cache / "source-builds").exists()


def test_flags_are_among_the_settings_that_name_a_build_and_its_objects(compiled, monkeypatch):
    compiled.install_program("nvcc", NVCC)
    flags = {"CXX": "env g++ -DPROBE", "CMAKE_ARGS": "-DA=1", "NVCC_APPEND_FLAGS": "-G"}
    monkeypatch.setattr("os.environ", compiled.env | flags | {"LDFLAGS": "", "TERM": "dumb"})
    toolchain = Toolchain()
    toolchain.check_cxx("", for_cuda=False)
    assert toolchain.variables == flags
    monkeypatch.setenv("CUDA_HOME", str(compiled.folder))
    toolchain.check_cuda("8.0")
    assert toolchain.variables["CUDAHOSTCXX"] == shutil.which("g++")


def test_a_compiler_that_may_not_be_run_is_listed_with_the_other_problems(compiled, tmp_path):
    (tmp_path / "c++").write_text("")
    compiled.add_patch("ours", {"csrc/plain.cpp": SOURCES["csrc/plain.cpp"] + "// ours\n"})
    result = compiled.run("build", "--from-source", env={"CXX": str(tmp_path / "c++")}, status=2)
    assert "c++ cannot be run" in result.stderr
