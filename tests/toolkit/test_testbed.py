"""The testbed's library, built by the real compiler from a miniature upstream and its torch."""

import pytest

from sandbox import write

pytestmark = pytest.mark.slow

TORCH = {
    "torch/__init__.py": "",
    "torch/include/torch/all.h": """
        #pragma once
        #include <cstdint>
        #include <optional>
        #include <stdexcept>
        namespace torch { struct Tensor {}; }
        namespace at { enum class ScalarType {}; }
    """,
    # The linker takes a comment for a script that adds nothing.
    "torch/lib/libtorch_cpu.so": "/* */",
    "torch/lib/libc10.so": "/* */",
}
SOURCES = {
    "csrc/cpu/generate_cpu_attn_dispatch.py": "",
    "csrc/cpu/bindings.cpp": 'int plain(), x86(); extern "C" int op() { return plain() + x86(); }',
    "csrc/cpu/plain.cpp": "int plain() { return 40; }",
    "csrc/cpu/x86.cpp": "int x86() { return 2; }",
    "csrc/cpu/arm.cpp": "#error This is for another CPU.",
}
CMAKE = """
set(VLLM_EXT_SRC
    "csrc/cpu/plain.cpp"
    "csrc/cpu/bindings.cpp")
if (ASIMD_FOUND)
    set(VLLM_EXT_SRC "csrc/cpu/arm.cpp" ${VLLM_EXT_SRC})
else()
    set(VLLM_EXT_SRC_AVX2
        # Not "csrc/cpu/arm.cpp" (see above)
        "csrc/cpu/dnnl_kernels.cpp"
        %s
        "csrc/cpu/bindings.cpp")
endif()
"""
CALL = "import ctypes, os; print(ctypes.CDLL(os.environ['CPU_TESTBED_KERNELS']).op())"


def start_on(fork, listed):
    fork.release("1.1.0", SOURCES | {"cmake/cpu_extension.cmake": CMAKE % listed}, requires="")
    fork.run("rebase")
    write(fork.patchset / "overlay", TORCH)
    fork.env["CUDA_VISIBLE_DEVICES"] = ""


def test_the_sources_are_those_that_upstream_lists_for_avx2_and_for_a_plain_cpu(fork):
    start_on(fork, '"csrc/cpu/x86.cpp"')
    assert fork.run("run", "--", "python", "-c", CALL).stdout == "42\n"


def test_a_library_that_does_not_load_is_not_cached(fork):
    start_on(fork, "")
    assert "undefined symbol: _Z3x86v" in fork.fails("run", "true")
    assert not list(fork.cache.glob("testbed/*kernels*"))
