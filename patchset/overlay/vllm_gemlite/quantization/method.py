"""A quantization method that runs gemlite itself, with no choice of kernel."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_gemlite.linear.multiplier import Multiplier


class MultiplierMethod(Multiplier, LinearMethodBase):
    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self.apply_weights(layer, x, bias)


def layer_shape(layer: Any) -> tuple[int, int]:
    """This rank's inputs and outputs, as far as a layer knows them before it has weights."""
    inputs = getattr(layer, "input_size_per_partition", layer.input_size)
    return inputs, getattr(layer, "output_size_per_partition", 1)
