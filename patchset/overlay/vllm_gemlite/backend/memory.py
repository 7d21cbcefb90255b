"""Count the bytes of a loaded model's weights, as they are and as they would be in 16 bits."""

from collections.abc import Iterable
from typing import NamedTuple

from torch.nn import Module
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from vllm_gemlite.layers import shape
from vllm_gemlite.layers.shape import Layer


class Sizes(NamedTuple):
    """Bytes on this rank."""

    before: int
    after: int
    left: int
    """Of `before`, what is not quantized."""

    def sentence(self) -> str:
        return f"Weights: {size(self.before)} in 16 bits, {size(self.after)} now."

    def warning(self) -> str | None:
        if self.left * 2 <= self.before:
            return None
        return (
            f"Most of the model is not quantized: {self.left / self.before:.0%} of its weights are "
            "still in 16 bits. They are its embeddings and the layers left to vLLM."
        )


def measure(modules: Iterable[Module]) -> Sizes:
    """Tensors that modules share count once."""
    before = after = left = 0
    seen = set()
    for module in modules:
        held, packed = 0, False
        for parameter in module.parameters(recurse=False):
            if parameter.data_ptr() not in seen:
                seen.add(parameter.data_ptr())
                held += parameter.nbytes
                packed |= parameter.itemsize == 1 or not parameter.is_floating_point()
        if packed and isinstance(module, Layer | RoutedExperts):
            before += 2 * _weights(module)
        else:
            if isinstance(module, LinearBase):  # On a CPU, vLLM keeps the matrix outside the layer.
                held = max(held, 2 * _weights(module))
            before += held
            left += held
        after += held
    return Sizes(before, after, left)


def _weights(layer: Layer | RoutedExperts) -> int:
    if isinstance(layer, RoutedExperts):
        moe = layer.moe_config
        each = (moe.w13_num_shards + 1) * moe.hidden_dim * moe.intermediate_size_per_partition
        return layer.local_num_experts * each
    k, n = shape.k_and_n(layer)
    return k * n


def size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"
