"""Let the low-bit kernels be imported and selected on the CPU, where Triton interprets them."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

from vllm_cpu_testbed.import_hooks import around_import


@functools.cache
def install() -> None:
    """Nothing heavy is imported until vLLM or a test asks for the module in question."""
    around_import("vllm_gemlite.gemm.device", _finding_the_pretend_gpu)
    around_import("vllm_gemlite.gemm.timing", _without_a_clock)
    around_import("vllm_gemlite.gemm.int4.kernel", _with_a_strict_interpreter)
    around_import("vllm_gemlite._vendor.gemlite", _with_a_pretend_gpu)
    around_import("gemlite", _with_a_pretend_gpu)


@contextmanager
def _finding_the_pretend_gpu(module: ModuleType) -> Iterator[None]:
    yield
    vars(module)["current"] = functools.partial(_describe, module.Gpu)


def _describe(record: Callable[[str, int, int, int], object]) -> object:
    from vllm_cpu_testbed.pretend_gpu import installed as gpu

    return record(gpu.name, gpu.capability, gpu.sm_count, 0)


@contextmanager
def _without_a_clock(_module: ModuleType) -> Iterator[None]:
    """There is no GPU to time, so all configs tie and the first is chosen."""
    import triton.testing

    triton.testing.do_bench_cudagraph = lambda *_, **__: 1.0
    yield


@contextmanager
def _with_a_strict_interpreter(_kernels: ModuleType) -> Iterator[None]:
    import triton

    from vllm_cpu_testbed import interpreter

    if triton.knobs.runtime.interpret:
        interpreter.adapt()
    yield


@contextmanager
def _with_a_pretend_gpu(gemlite: ModuleType) -> Iterator[None]:
    import triton

    from vllm_cpu_testbed import interpreter, pretend_gpu

    with _without_a_clock(gemlite), _with_a_strict_interpreter(gemlite), pretend_gpu.present():
        yield
    if triton.knobs.runtime.interpret:
        gemlite.quant_utils.libdevice = interpreter.libdevice
