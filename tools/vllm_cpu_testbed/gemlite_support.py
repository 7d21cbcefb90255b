"""Let gemlite be imported and selected on the CPU, where Triton's interpreter runs its kernels."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from vllm_cpu_testbed.import_hooks import around_import


@functools.cache
def install() -> None:
    """Nothing heavy is imported until vLLM or a test asks for the module in question."""
    around_import("vllm_gemlite.kernels.cards", _finding_the_pretend_gpu)
    around_import("vllm_gemlite._vendor.gemlite", _with_a_pretend_gpu)
    around_import("gemlite", _with_a_pretend_gpu)


@contextmanager
def _finding_the_pretend_gpu(cards: Any) -> Iterator[None]:
    def current() -> Any:
        from vllm_cpu_testbed.pretend_gpu import installed as gpu

        return cards.Card(gpu.name, gpu.capability, gpu.processors, l2_bytes=0)

    yield
    cards.current = current


@contextmanager
def _with_a_pretend_gpu(gemlite: ModuleType) -> Iterator[None]:
    import triton.testing

    from vllm_cpu_testbed import interpreter, pretend_gpu

    if triton.knobs.runtime.interpret:
        interpreter.adapt()
    # There is no GPU to time, so all tiles tie and the first is chosen.
    triton.testing.do_bench_cudagraph = lambda *_, **__: 1.0
    with pretend_gpu.present():
        yield
    if triton.knobs.runtime.interpret:
        gemlite.quant_utils.libdevice = interpreter.libdevice
