"""A quantization method that runs our kernels itself, with no choice among vLLM's."""

import torch
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_gemlite.linear.repacking import RepackingBase


class GemLiteLinearMethod(RepackingBase, LinearMethodBase):
    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self.apply_weights(layer, x, bias)
