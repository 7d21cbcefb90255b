"""Follow a model as vLLM creates its weights and reads them.

vLLM's layers import this module, so it imports the rest of vLLM late.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from vllm_gemlite.layers import state
from vllm_gemlite.layers.state import LayerState
from vllm_gemlite.quantization import names

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from vllm.config import ModelConfig
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    from vllm_gemlite.layers.shape import Layer

    Weights = Generator[tuple[str, Tensor], None, None]
    GetAllWeights = Callable[[DefaultModelLoader, ModelConfig, Module], Weights]


def create_weights_for(layer: Layer) -> Callable[..., None]:
    """The `create_weights` of the layer's method, with our checks if gemlite was asked for."""
    own = state.find(layer)
    if own is None:
        return layer.quant_method.create_weights
    return functools.partial(_create_checked_weights, layer.quant_method.create_weights, layer, own)


def _create_checked_weights(
    create: Callable[..., None],
    layer: Layer,
    own: LayerState,
    /,
    *args: object,
    weight_loader: Callable[..., object],
    **kwargs: object,
) -> None:
    """Call `create`, and note whether one of our kernels got the layer, or why none did."""
    from vllm_gemlite.layers import weight_checks
    from vllm_gemlite.linear import inspection
    from vllm_gemlite.linear.base import GemLiteLinearBase

    # vLLM fills a parameter on the meta device later, through a loader that it must know.
    if not layer.quant_method.uses_meta_device:
        weight_loader = own.weight_loader = weight_checks.checking_loader(weight_loader, layer, own)
    with own.naming_errors():
        try:
            with _without_misaligned_blocks(layer):
                create(*args, weight_loader=weight_loader, **kwargs)
        finally:
            own.fallback_reason = own.fallback_reason or inspection.refusal(layer)
    own.method = layer.quant_method
    kernel = inspection.chosen_kernel(layer)
    if isinstance(kernel, GemLiteLinearBase):
        kernel.claim(layer)
        own.arrived = dict.fromkeys(weight_checks.watched_parameters(layer, own), False)


def check_loaded(model: Module) -> None:
    """Raise if the checkpoint lacked a tensor for one of our layers. Only the first load counts."""
    states = {layer: state.find(layer) for layer in model.modules()}
    watched = {layer: own for layer, own in states.items() if own and own.arrived}
    if not watched:
        return
    from vllm_gemlite.layers import weight_checks
    from vllm_gemlite.linear.base import kernel_of

    # Some loaders, such as `dummy` and `sharded_state`, fill parameters without a weight loader.
    any_arrived = any(any(own.arrived.values()) for own in watched.values())
    for layer, own in watched.items():
        kernel = kernel_of(layer)
        if any_arrived and kernel:
            ours = weight_checks.watched_parameters(layer, own)
            missing = [name for name, came in own.arrived.items() if not came and name in ours]
            weight_checks.check_complete(layer, own, missing, kernel.unused_parameters())
        own.arrived.clear()


def reading_hqq(get_all_weights: GetAllWeights) -> GetAllWeights:
    """Decorate the default loader's `get_all_weights`: convert HQQ's tensors as they are read."""

    @functools.wraps(get_all_weights)
    def read(loader: DefaultModelLoader, model_config: ModelConfig, model: Module) -> Weights:
        from vllm.config import ModelConfig

        weights = get_all_weights(loader, model_config, model)
        # Upstream's tests pass a bare namespace for the config.
        method = model_config.quantization if isinstance(model_config, ModelConfig) else None
        if method not in (names.HQQ, names.SAVED):
            return weights
        from vllm_gemlite.quantization import hqq_metadata, hqq_weights, saved, saved_record

        if method == names.SAVED:
            stated = model_config.model_arch_config.quantization_config
            return saved.convert(weights, saved_record.read(stated or {}))
        layers = hqq_metadata.read_layers(model_config.model, model_config.revision)
        return hqq_weights.convert(weights, layers)

    return read


def _without_misaligned_blocks(layer: Layer) -> AbstractContextManager[object]:
    """Leave FP8 blocks to vLLM if fusing misaligns them. A kernel's own config does not show it."""
    from vllm.config import get_current_vllm_config, set_current_vllm_config
    from vllm.model_executor.layers.linear import LinearBase

    from vllm_gemlite.layers import shape
    from vllm_gemlite.linear.eight_bit import misaligned_blocks_reason

    has_odd_blocks = isinstance(layer, LinearBase) and layer.allow_fp8_block_shape_mismatch
    if not has_odd_blocks or not misaligned_blocks_reason(shape.widths(layer)):
        return nullcontext()
    config = copy.copy(get_current_vllm_config())
    config.kernel_config = kernels = copy.copy(config.kernel_config)
    overrides = dict(kernels.linear_backend_per_quant or {})
    if overrides.get("fp8_block_w8a8", kernels.linear_backend) == "gemlite":
        kernels.linear_backend_per_quant = overrides | {"fp8_block_w8a8": "auto"}
    return set_current_vllm_config(config)
