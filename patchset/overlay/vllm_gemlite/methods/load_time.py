"""Quantize a linear layer as soon as its 16-bit weight has been read."""

from collections.abc import Callable

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload.layerwise import (
    get_layerwise_info,
    initialize_online_processing,
)
from vllm.model_executor.model_loader.reload.meta import materialize_layer
from vllm.model_executor.parameter import BasevLLMParameter

from vllm_gemlite.formats import grids, quantizers
from vllm_gemlite.formats.catalog import FORMATS, Operands
from vllm_gemlite.layers import sealing, shape, weight_checks
from vllm_gemlite.layers.shape import Layer
from vllm_gemlite.linear.base import tensor
from vllm_gemlite.methods.method import GemLiteLinearMethod
from vllm_gemlite.methods.names import Setting
from vllm_gemlite.methods.search import Search, Searching


class GemLiteLoadTimeLinearMethod(GemLiteLinearMethod, OnlineLinearBase, Searching):
    """vLLM creates the weight on the meta device, and calls us as soon as it has all arrived."""

    activation_quant_key = None
    parameter_names = ("weight", "weight_scale", "weight_zero_point", "weight_global_scale")
    zeros_kind = "float"

    def __init__(self, setting: Setting) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.setting, self.format, self.group = setting, FORMATS[setting.format], setting.group
        if setting.fit == "importance":
            self.search = Search()

    def tie_weights(self, layer: torch.nn.Module, embed_tokens: torch.nn.Module) -> torch.nn.Module:
        """Share the weight. The head is then left in 16 bits."""
        layer.weight = embed_tokens.weight
        return layer

    def way_to_read(self, layer: torch.nn.Module, layer_name: str) -> str:
        if isinstance(layer, LinearBase):
            return sealing.ignoring(layer_name)
        return "Take it out of `targets` in --quantization-config."

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        # vLLM calls again once the whole model is in. A reload brings a new 16-bit weight.
        if tensor(layer, "weight").dtype in (torch.float16, torch.bfloat16):
            super().process_weights_after_loading(layer)

    def read(self, layer: torch.nn.Module) -> Operands:
        assert isinstance(layer, Layer)
        decision, weight = self.claim(layer), tensor(layer, "weight").data
        if not self._stored and not weight_checks.is_dummy_load():
            arrived = "weight" in dict(get_layerwise_info(layer).loaded_weights)
            weight_checks.check_complete(layer, decision, [] if arrived else ["weight"])
        weight_checks.check_finite({"weight": weight}, decision)
        if self.search:
            return grids.quantize(weight, self.group, self.search.importance())
        return quantizers.quantize(weight, self.format, self.group, shape.widths(layer))


def defer_quantization(layer: Layer, loader: Callable[..., object]) -> None:
    """Give the layer its plain loader back, until `enable_quantization` or `keep_16_bit`.

    A model may replace or wrap a loader as it is built, and vLLM's buffering must come outside.
    """
    weight = tensor(layer, "weight")
    assert isinstance(weight, BasevLLMParameter)
    weight.weight_loader = loader
    get_layerwise_info(layer).reset()


def enable_quantization(layer: Layer) -> None:
    """Have vLLM buffer the layer's tensors, and call its method when they are all there."""
    initialize_online_processing(layer)


def keep_16_bit(layer: Layer) -> None:
    """Make it an ordinary 16-bit layer."""
    if isinstance(layer, LinearBase):
        layer.quant_method = UnquantizedLinearMethod()
    else:
        layer.quant_method = UnquantizedEmbeddingMethod()
    materialize_layer(layer, get_layerwise_info(layer))
