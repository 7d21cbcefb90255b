"""Once a model is built, and before it loads, give vLLM the layers that must not be ours.

A layer chooses its method knowing only its own name. What it is shows in the whole model.
vLLM's loader imports this module, so it imports the rest of vLLM late.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from vllm_gemlite.backend import resolve
from vllm_gemlite.layers import state
from vllm_gemlite.quantization import names

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.config import VllmConfig

_P = ParamSpec("_P")
_READ_DIRECTLY = "the model reads its weight directly"


def reviewing_layers(
    initialize: Callable[Concatenate[VllmConfig, _P], Module],
) -> Callable[..., Module]:
    """Decorate `initialize_model`. A model that builds another within it is reviewed as one."""

    @functools.wraps(initialize)
    def build(vllm_config: VllmConfig, *args: _P.args, **kwargs: _P.kwargs) -> Module:
        if not _may_be_ours(vllm_config):
            return initialize(vllm_config, *args, **kwargs)
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

        from vllm_gemlite.quantization import load_time

        if load_time.is_undecided():
            return initialize(vllm_config, *args, **kwargs)
        with load_time.undecided():
            model = initialize(vllm_config, *args, **kwargs)
        with set_current_vllm_config(vllm_config):
            _review(model, vllm_config)
        _seal(model)
        record_metadata_for_reloading(model)
        return model

    return build


def _reasons_to_leave(model: Module, leave_towers: bool) -> dict[Module, str]:
    """The modules that a preset must leave in 16 bits, each with the reason."""
    from vllm_gemlite.layers import direct_reads, roles

    reasons = dict.fromkeys(direct_reads.layers(model), _READ_DIRECTLY)
    reasons |= dict.fromkeys(roles.tied_heads(model), "tied to the input embeddings")
    reasons |= dict.fromkeys(roles.routers(model), "a router")
    if leave_towers:
        reasons |= dict.fromkeys(roles.towers(model), "part of a vision or audio tower")
    return reasons


def _may_be_ours(config: VllmConfig) -> bool:
    from vllm.config import VllmConfig

    # Upstream's tests pass a bare namespace for the config.
    return isinstance(config, VllmConfig) and (
        isinstance(config.quant_config, names.NeedsGemLite) or resolve.is_requested(config)
    )


def _review(model: Module, config: VllmConfig) -> None:
    from vllm_gemlite.backend import hand_back
    from vllm_gemlite.layers import direct_reads
    from vllm_gemlite.layers.shape import Layer
    from vllm_gemlite.linear.base import kernel_of, release
    from vllm_gemlite.quantization import load_time
    from vllm_gemlite.quantization.online import PresetConfig

    preset = config.quant_config
    reasons = dict.fromkeys(_fill_aliases(model), _READ_DIRECTLY)
    leave_towers = not isinstance(preset, PresetConfig) or preset.leaves_towers
    reasons |= _reasons_to_leave(model, leave_towers)
    read = set(model.modules() if config.kernel_config.monokernel else direct_reads.layers(model))
    for layer in model.modules():
        own, kernel = state.find(layer), kernel_of(layer)
        if not (own and kernel and isinstance(layer, Layer)):
            continue
        if isinstance(kernel, load_time.GemLiteLoadTimeLinearMethod):
            if layer in reasons:
                release(layer, f"{reasons[layer]}, so left in 16 bits")
                load_time.leave(layer)
            else:
                load_time.take(layer)
        elif layer.quant_method is not own.method:
            release(layer, "the model gave it a method of its own")
        elif layer in read and "weight" in dict(layer.named_parameters(recurse=False)):
            release(layer, _READ_DIRECTLY)
            with own.naming_errors():
                hand_back.choose_again(layer, config)
    if isinstance(preset, PresetConfig):
        _note_unoffered(model, reasons)


def _fill_aliases(model: Module) -> set[Module]:
    """Give real weights to the preset's layers that the model has aliases of, and return them."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import materialize_layer

    from vllm_gemlite.layers import aliases
    from vllm_gemlite.linear.base import kernel_of
    from vllm_gemlite.quantization.load_time import GemLiteLoadTimeLinearMethod

    offered = {
        layer
        for layer in model.modules()
        if isinstance(kernel_of(layer), GemLiteLoadTimeLinearMethod)
    }
    shared = list(aliases.find(model, offered))
    for layer in {alias.layer for alias in shared}:
        materialize_layer(layer, get_layerwise_info(layer))
    for alias in shared:
        alias.follow()
    return offered & {module for alias in shared for module in (alias.layer, alias.holder)}


def _seal(model: Module) -> None:
    """Seal what our own methods load. A layer of vLLM's methods is sealed once we convert it."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    from vllm_gemlite.layers import sealing
    from vllm_gemlite.linear.base import kernel_of
    from vllm_gemlite.linear.repacking import RepackingBase

    for layer in model.modules():
        own, kernel = state.find(layer), kernel_of(layer)
        if own is None:
            continue
        if isinstance(kernel, RepackingBase):
            kernel.seal(layer, own.name)
        elif own.experts and isinstance(layer, RoutedExperts):
            way_out = sealing.OTHER_CHECKPOINT
            if layer.quant_method.uses_meta_device:
                way_out = sealing.ignoring(own.name)
            sealing.seal(layer, own.name, way_out)


def _note_unoffered(model: Module, reasons: dict[Module, str]) -> None:
    """Give a reason to each linear layer that the model builds without its quantization config."""
    from torch.nn import Linear
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.models.utils import PPMissingLayer

    for name, layer in model.named_modules():
        is_linear = isinstance(layer, Linear | LinearBase) and not isinstance(layer, PPMissingLayer)
        if is_linear and state.find(layer) is None:
            reason = reasons.get(layer, "the model never quantizes it")
            prefix = layer.prefix if isinstance(layer, LinearBase) else None
            state.attach(layer, state.LayerState(prefix or name, f"{reason}, so left in 16 bits"))
