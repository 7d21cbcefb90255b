"""The gemlite backend for the first release's patches, which lack some of today's lines.

What those lines do is done here by changing vLLM's objects as they are made.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from vllm_gemlite.backend import config as backend_config
from vllm_gemlite.backend import loading, resolve, startup
from vllm_gemlite.layers import state

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.quantization.base_config import (
        QuantizationConfig,
        QuantizeMethodBase,
    )

_built: weakref.WeakKeyDictionary[torch.nn.Module, None] = weakref.WeakKeyDictionary()
"""These patches do not hand us the model, so its layers are collected here, in order."""


def configure_gemlite(config: VllmConfig) -> None:
    _add_missing_fields()
    backend_config.configure_gemlite(config)


def offering_gemlite(resolve_method: resolve.Resolve) -> resolve.Resolve:
    preferring = resolve.prefer_gemlite(resolve_method)

    @functools.wraps(resolve_method)
    def resolve_and_follow(
        quant_config: QuantizationConfig, layer: torch.nn.Module, prefix: str
    ) -> QuantizeMethodBase | None:
        _add_missing_fields()
        method = preferring(quant_config, layer, prefix)
        if method and state.find(layer):
            _built[layer] = None
            _keep_16_bit_activations(quant_config, layer, prefix)
            _follow_creation(layer, method)
        return method

    return resolve_and_follow


def start_gemlite(config: VllmConfig, device: torch.device | None) -> None:
    _add_missing_fields()
    layers = torch.nn.ModuleList(_built)
    _built.clear()
    loading.check_loaded(layers)
    startup.start_gemlite(config, device, [layers])


def _add_missing_fields() -> None:
    """Without a digest in the compile cache's key, each layer keeps the kernels that it had."""
    from vllm.config import KernelConfig

    _add_default(KernelConfig, "gemlite_kernels", "gemlite")
    _add_default(KernelConfig, "gemlite_pdl", False)


def _add_default(config: type, name: str, value: object) -> None:
    if name not in vars(config):
        setattr(config, name, value)


def _keep_16_bit_activations(
    quant_config: QuantizationConfig, layer: torch.nn.Module, prefix: str
) -> None:
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
        CompressedTensorsW4A4Mxfp4,
    )

    is_mxfp4 = isinstance(vars(layer).get("scheme"), CompressedTensorsW4A4Mxfp4)
    if is_mxfp4 and isinstance(quant_config, compressed_tensors.CompressedTensorsConfig):
        stated = quant_config.get_scheme_dict(layer, prefix) or {}
        if stated.get("input_activations") is None:
            vars(layer)["scheme"] = CompressedTensorsW4A4Mxfp4(resolve.mxfp4_activation_key(None))


def _follow_creation(module: torch.nn.Module, method: QuantizeMethodBase) -> None:
    from vllm.model_executor.kernels.linear import (
        FP8ScaledMMLinearLayerConfig,
    )

    from vllm_gemlite.layers.shape import Layer

    own, create = state.find(module), method.create_weights
    if own is None or not isinstance(module, Layer):
        return
    _add_default(FP8ScaledMMLinearLayerConfig, "weight_only", False)

    def create_once(*args: object, weight_loader: Callable[..., object], **kwargs: object) -> None:
        del vars(method)["create_weights"]
        loading.create_checked_weights(
            create, module, own, *args, weight_loader=weight_loader, **kwargs
        )

    vars(method)["create_weights"] = create_once
