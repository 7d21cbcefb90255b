"""Quantize a linear layer as soon as its 16-bit weight has been read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import cast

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

from vllm_gemlite.formats import quantizers
from vllm_gemlite.formats.catalog import Format, Operands
from vllm_gemlite.layers import sealing, shape, weight_checks
from vllm_gemlite.layers.shape import Layer
from vllm_gemlite.linear.base import tensor
from vllm_gemlite.quantization.method import GemLiteLinearMethod

_undecided: ContextVar[bool] = ContextVar("undecided", default=False)


class GemLiteLoadTimeLinearMethod(GemLiteLinearMethod, OnlineLinearBase):
    """vLLM creates the weight on the meta device, and calls us as soon as it has all arrived."""

    activation_quant_key = None
    parameter_names = ("weight", "weight_scale", "weight_zero_point", "weight_global_scale")
    zeros_kind = "float"

    def __init__(self, format: Format, group: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.format, self.group = format, group

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: object,
    ) -> None:
        super().create_weights(
            layer,
            input_size_per_partition,
            output_partition_sizes,
            input_size,
            output_size,
            params_dtype,
            **extra_weight_attrs,
        )
        if _undecided.get():
            weight = tensor(layer, "weight")
            assert isinstance(weight, BasevLLMParameter)
            weight.weight_loader = cast(Callable[..., None], extra_weight_attrs["weight_loader"])
            get_layerwise_info(layer).reset()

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
        own, weight = self.claim(layer), tensor(layer, "weight").data
        if not self._stored and not weight_checks.is_dummy_load():
            arrived = "weight" in dict(get_layerwise_info(layer).loaded_weights)
            weight_checks.check_complete(layer, own, [] if arrived else ["weight"])
        weight_checks.check_finite({"weight": weight}, own)
        return quantizers.quantize(weight, self.format, self.group, shape.widths(layer))


@contextmanager
def undecided() -> Iterator[None]:
    """Layers built within keep their plain loaders, and each needs `take` or `leave` afterwards.

    A model may replace or wrap a loader as it is built, and vLLM's buffering must come outside.
    """
    token = _undecided.set(True)
    try:
        yield
    finally:
        _undecided.reset(token)


def is_undecided() -> bool:
    return _undecided.get()


def take(layer: Layer) -> None:
    """Have vLLM buffer the layer's tensors, and call its method when they are all there."""
    initialize_online_processing(layer)


def leave(layer: Layer) -> None:
    """Make it an ordinary 16-bit layer."""
    if isinstance(layer, LinearBase):
        layer.quant_method = UnquantizedLinearMethod()
    else:
        layer.quant_method = UnquantizedEmbeddingMethod()
    materialize_layer(layer, get_layerwise_info(layer))
