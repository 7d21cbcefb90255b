"""Time a layer as a server runs it: from a CUDA graph, with its weights out of the L2 cache."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from vllm_gemlite.kernels.cards import Card

_Weights = TypeVar("_Weights")
_MOST_COPIES = 32


def copies_needed(weights: Sequence[torch.Tensor | None], card: Card) -> int:
    """So many that one has left the cache before its turn comes again."""
    size = sum(tensor.nbytes for tensor in weights if tensor is not None)
    return min(1 + 2 * card.l2_bytes // size, _MOST_COPIES)


def seconds(
    layer: Callable[[_Weights], object], copies: Sequence[_Weights], milliseconds: int = 3
) -> float:
    """The median for one call, over replays of a graph that runs for about `milliseconds`."""
    import triton.testing

    def each_once() -> None:
        for copy in copies:
            layer(copy)

    median = triton.testing.do_bench_cudagraph(each_once, rep=milliseconds, return_mode="median")
    return float(median) / 1000 / len(copies)
