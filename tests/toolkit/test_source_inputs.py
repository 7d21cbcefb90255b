"""Which extensions a change reaches, and what of upstream's CMake they need."""

import subprocess
from types import SimpleNamespace

import pytest

from sandbox import AUTHOR, write
from vllm_fork.build.source import cmake, inputs
from vllm_fork.git import Repository

CMAKE = """\
set(PLAIN_SRC "csrc/plain.cpp")  # csrc/unused.cu is not built (yet
define_extension_target(plain LANGUAGE CXX SOURCES ${PLAIN_SRC})
define_extension_target(tensors LANGUAGE CXX SOURCES csrc/tensors.cpp)
if (NOT GPU)
  return()
endif()
if (CMAKE_CXX_COMPILER_VERSION VERSION_LESS "11")
  message(FATAL_ERROR "Too old for (all) of it")
endif()
set(FLAGS -O3)
set(SHARED_SRC csrc/both.cu)
SET(DENSE_SRC "csrc/dense.cu" ${SHARED_SRC})
if (HOPPER)
  list(APPEND DENSE_SRC "${CMAKE_CURRENT_SOURCE_DIR}/csrc/hopper.cu")
endif()
include(cmake/external_projects/gemm.cmake)
define_extension_target(dense LANGUAGE CUDA SOURCES ${DENSE_SRC} COMPILE_FLAGS ${FLAGS})
set(MOE_SRC csrc/moe/ops.cu)
execute_process(COMMAND python ${CMAKE_CURRENT_SOURCE_DIR}/csrc/generate.py)
file(GLOB GENERATED "csrc/moe/marlin/kernel_*.cu")
define_extension_target(moe LANGUAGE CUDA SOURCES ${MOE_SRC} ${SHARED_SRC} ${GENERATED})
target_compile_definitions(moe PRIVATE FAST)
add_library(extra OBJECT csrc/extra.cu)
target_link_libraries(moe PRIVATE extra)
if (CMAKE_CXX_COMPILER_VERSION VERSION_LESS "13")
  message(FATAL_ERROR "Too old for the rest")
endif()
include(cmake/external_projects/more.cmake)
include(cmake/external_projects/kda.cmake)
"""
EXTERNAL = "cmake/external_projects"
KDA = "define_extension_target(kda SOURCES csrc/kda.cpp ${kda_SOURCE_DIR}/csrc/dense.cu)"
TREE = {
    "CMakeLists.txt": CMAKE,
    f"{EXTERNAL}/gemm.cmake": "FetchContent_Populate(gemm)\n",
    f"{EXTERNAL}/more.cmake": "target_sources(dense PRIVATE csrc/late.cu)\n",
    f"{EXTERNAL}/kda.cmake": KDA,
    "csrc/plain.cpp": '#include "core/names.h"\n',
    "csrc/tensors.cpp": '#include "torch_utils.h"\n',
    "csrc/torch_utils.h": "#include <torch/all.h>\n",
    "csrc/dense.cu": '#include "ops.h"\n#include "core/types.h"\n#include <layout.h>\n',
    "csrc/moe/ops.cu": '#include "own.h"\n#if 0\n#  include "../core/types.h"\n#endif\n',
    "csrc/core/types.h": '#include "limits.h"\n#include "types.h"\n',
    "csrc/kda.cpp": '#include "core/names.h"\n',
    "csrc/generate.py": "TEMPLATE = '#include \"core/tiles.h\"'\n",
    **dict.fromkeys(("csrc/both.cu", "csrc/hopper.cu", "csrc/late.cu", "csrc/unused.cu"), ""),
    **dict.fromkeys(("csrc/ops.h", "csrc/moe/own.h", "csrc/moe/marlin/template.h"), ""),
    **dict.fromkeys(("csrc/core/limits.h", "csrc/core/names.h", "csrc/core/tiles.h"), ""),
    **dict.fromkeys(("csrc/include/layout.h", "csrc/extra.cu"), ""),
}


@pytest.fixture
def trace(tmp_path):
    def git(*args):
        env = AUTHOR | {"GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(["git", *args], cwd=tmp_path, env=env, text=True).strip()

    def tree(files):
        write(tmp_path, files)
        git("add", "--all")
        return git("write-tree")

    def trace(changes):
        git("init", "-q")
        pin = SimpleNamespace(commit=tree(TREE))
        stack = SimpleNamespace(
            repository=Repository(tmp_path / ".git"), pin=pin, tip=tree(changes)
        )
        return inputs.trace(stack, list(changes))

    return trace


def edited(old, new):
    assert old in CMAKE
    return {"CMakeLists.txt": CMAKE.replace(old, new, 1)}


@pytest.mark.parametrize(
    ("path", "extensions"),
    [
        ("csrc/dense.cu", ["dense"]),
        ("csrc/hopper.cu", ["dense"]),
        ("csrc/late.cu", ["dense"]),
        ("csrc/include/layout.h", ["dense"]),
        ("csrc/moe/own.h", ["moe"]),
        ("csrc/generate.py", ["moe"]),
        ("csrc/core/tiles.h", ["moe"]),
        ("csrc/moe/marlin/template.h", ["moe"]),
        ("csrc/both.cu", ["dense", "moe"]),
        ("csrc/core/limits.h", ["dense", "moe"]),
        ("csrc/core/names.h", ["kda", "plain"]),
        ("csrc/extra.cu", ["kda", "moe"]),
        ("csrc/README.md", []),
    ],
)
def test_a_file_reaches_every_extension_that_it_could_go_into(trace, path, extensions):
    reach = trace({path: TREE.get(path, "") + "// ours\n"})
    assert (reach.extensions, reach.unplaced) == (extensions, [])
    assert reach.plain == {"plain"}


@pytest.mark.parametrize(
    ("changes", "extensions"),
    [
        ({"csrc/moe/own.h": None}, ["moe"]),
        ({"csrc/new.cu": "", **edited("moe/ops.cu", "moe/ops.cu\n  csrc/new.cu")}, ["moe"]),
        ({"csrc/new.cu": "", **edited("if (HOP", "list(APPEND SHARED_SRC csrc/new.cu)\nif (HOP")},
         ["dense", "moe"]),
        (edited(' "csrc/dense.cu"', ' "csrc/dense.cu" csrc/unused.cu'), ["dense", "moe"]),
        (edited("PRIVATE FAST", "PRIVATE SLOW"), ["moe"]),
        ({"CMakeLists.txt": CMAKE + "set_gencode_flags_for_srcs(SRCS csrc/kda.cpp)"}, ["kda"]),
        (edited("(yet", "(yet)\nmessage(STATUS hello)"), []),
    ],
)  # fmt: skip
def test_a_change_to_an_extensions_sources_or_options_reaches_it(trace, changes, extensions):
    reach = trace(changes)
    assert (reach.extensions, reach.unplaced) == (extensions, [])


@pytest.mark.parametrize(
    "changes",
    [
        {"csrc/unused.cu": "// ours\n"},
        {"rust/main.rs": ""},
        {f"{EXTERNAL}/gemm.cmake": "FetchContent_Populate(gemm GIT_TAG other)\n"},
        {f"{EXTERNAL}/kda.cmake": None},
        edited("-O3", "-O2"),
        edited("set(FLAGS -O3)", "set(FLAGS -O3 -include csrc/moe/own.h)"),
        edited("if (HOPPER)", "if (AMPERE)"),
        {"CMakeLists.txt": CMAKE + "add_compile_definitions(OURS)\n"},
        {"CMakeLists.txt": CMAKE + "define_extension_target(new SOURCES csrc/unused.cu)\n"},
    ],
)
def test_any_other_change_may_reach_anything(trace, changes):
    assert trace(changes).unplaced == list(changes)


@pytest.mark.parametrize(
    ("extension", "projects", "compilers"),
    [("moe", [], ["11"]), ("dense", ["gemm", "more"], ["11"]), ("kda", ["kda"], ["11", "13"])],
)
def test_an_extension_needs_only_its_own_projects_and_compiler(extension, projects, compilers):
    trimmed = cmake.trim(
        {path: text for path, text in TREE.items() if "csrc" not in path}, [extension]
    )
    assert list(trimmed) == ["CMakeLists.txt", *(f"{EXTERNAL}/{name}.cmake" for name in projects)]
    left = list(cmake.commands(trimmed))
    assert [c.arguments[-1] for c in left if "VERSION_LESS" in c.arguments] == compilers
    assert [c.subject for c in left if c.name == cmake.DEFINITION][:4] == [
        *("plain", "tensors", "dense", "moe")
    ]
