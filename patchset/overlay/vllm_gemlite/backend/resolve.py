"""Choose each layer's quantization method, when gemlite has been asked for or is needed.

vLLM's base classes import this module, so it imports the rest of vLLM late.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_gemlite.layers import decisions
from vllm_gemlite.methods import names

if TYPE_CHECKING:
    from compressed_tensors.quantization import QuantizationArgs
    from torch.nn import Module
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.quantization.base_config import (
        QuantizationConfig,
        QuantizeMethodBase,
    )
    from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

    Resolve = Callable[[QuantizationConfig, Module, str], QuantizeMethodBase | None]


def prefer_gemlite(resolve: Resolve) -> Resolve:
    """Decorate `resolve_quant_method`: open a record, and offer the layer to our methods."""

    @functools.wraps(resolve)
    def resolve_with_gemlite(
        quant_config: QuantizationConfig, layer: Module, prefix: str
    ) -> QuantizeMethodBase | None:
        if not (isinstance(quant_config, names.NeedsGemLite) or is_requested()):
            return resolve(quant_config, layer, prefix)
        from vllm_gemlite.methods import packed

        decision = decisions.attach(layer, prefix or type(layer).__name__)
        with decision.deciding(layer):
            packed_method = packed.gemlite_method_for(quant_config, layer, prefix)
            decision.method = method = packed_method or resolve(quant_config, layer, prefix)
        return method

    return resolve_with_gemlite


def is_requested(config: VllmConfig | None = None) -> bool:
    """Whether gemlite is the backend for any kind of layer, by default in the current config."""
    from vllm.config import get_current_vllm_config_or_none

    config = config or get_current_vllm_config_or_none()
    if config is None:
        return False
    overrides = config.kernel_config.linear_backend_per_quant or {}
    return "gemlite" in (config.kernel_config.linear_backend, *overrides.values())


def mxfp4_activation_key(stated: QuantizationArgs | None) -> QuantKey | None:
    """The activations to ask for with MXFP4 weights from compressed-tensors.

    vLLM always asks for FP4. With gemlite, they stay in 16 bits if the checkpoint says so.
    """
    from vllm.model_executor.kernels.linear import _get_linear_backend
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic

    if stated is None and _get_linear_backend(quantization="mxfp4") == "gemlite":
        return None
    return kMxfp4Dynamic


def mxfp8_activation_key(stated: QuantizationArgs | None) -> QuantKey | None:
    """The same for MXFP8 weights."""
    from vllm.model_executor.kernels.linear import _get_linear_backend
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

    if stated is None and _get_linear_backend(quantization="mxfp8") == "gemlite":
        return None
    return kMxfp8Dynamic
