"""Time a layer as a server runs it: from a CUDA graph, with its weights out of the L2 cache."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from vllm_gemlite.gemm.device import Gpu

_Weights = TypeVar("_Weights")
_MOST_COPIES = 32


def copies_needed(weight_bytes: int, gpu: Gpu) -> int:
    """How many copies of a layer it takes for one to leave the cache before its next turn."""
    return min(2 + 2 * gpu.l2_bytes // weight_bytes, _MOST_COPIES)


def time_with_cuda_graph(
    layer: Callable[[_Weights], object], copies: Sequence[_Weights], milliseconds: int = 3
) -> float:
    """The median seconds for one call, over replays of a graph of about `milliseconds`."""
    import triton.testing

    def each_once() -> None:
        for copy in copies:
            layer(copy)

    median = triton.testing.do_bench_cudagraph(each_once, rep=milliseconds, return_mode="median")
    return float(median) / 1000 / len(copies)
