"""Let gemlite be imported and selected on the CPU, where Triton's interpreter runs its kernels."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from vllm_cpu_testbed.import_hooks import around_import


@functools.cache
def install() -> None:
    """Nothing heavy is imported until vLLM or a test asks for the module in question."""
    around_import("vllm.model_executor.kernels.linear", _offering_gemlite)
    around_import("vllm_gemlite._vendor.gemlite", _with_a_pretend_gpu)
    around_import("gemlite", _with_a_pretend_gpu)


@contextmanager
def _offering_gemlite(linear: ModuleType) -> Iterator[None]:
    """The wheel offers gemlite on CUDA only."""
    yield
    from vllm.platforms import PlatformEnum

    for kernel in getattr(linear, "_LINEAR_BACKEND_KERNEL_MAP", {}).get("gemlite", ()):
        linear.register_linear_kernel(kernel, PlatformEnum.CPU)


@contextmanager
def _with_a_pretend_gpu(gemlite: ModuleType) -> Iterator[None]:
    import torch
    import triton

    from vllm_cpu_testbed import interpreter, pretend_gpu

    if triton.knobs.runtime.interpret:
        interpreter.adapt()
    with pretend_gpu.present():
        yield
    # GEMV looks up a table of doubled FP4 values by the GPU's index, which the CPU lacks.
    doubled = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12], dtype=torch.int8)
    gemlite.triton_kernels.gemv_kernels.fp4_mapping = {None: torch.cat([doubled, -doubled])}
