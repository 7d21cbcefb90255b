"""A layer's name and this rank's share of its matrix, known before it has weights."""

from typing import cast

import torch
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

Layer = LinearBase | VocabParallelEmbedding
"""The layers that a linear method can serve. The second is an `lm_head`."""


def name_of(layer: torch.nn.Module) -> str:
    """The layer's name in the model, or that of its class."""
    prefix = layer.prefix if isinstance(layer, LinearBase) else ""
    return prefix or type(layer).__name__


def widths(layer: Layer) -> list[int]:
    """The outputs of each matrix that is fused into the layer."""
    if isinstance(layer, ColumnParallelLinear | RowParallelLinear | VocabParallelEmbedding):
        return list(layer.output_partition_sizes)
    if isinstance(layer, ReplicatedLinear):
        return list(cast(list[int], layer.output_partition_sizes))
    return [layer.output_size]


def k_and_n(layer: Layer) -> tuple[int, int]:
    """The inputs and the outputs."""
    k = layer.input_size_per_partition if isinstance(layer, RowParallelLinear) else layer.input_size
    return k, sum(widths(layer))
