"""Once a model is built, and before it loads, settle each of its layers.

A layer chooses its method knowing only its own name. What it is shows in the whole model.
vLLM's loader imports this module, so it imports the rest of vLLM late.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from vllm_gemlite.backend import resolve
from vllm_gemlite.layers import decisions
from vllm_gemlite.methods import names

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.config import VllmConfig

_P = ParamSpec("_P")
_building: ContextVar[bool] = ContextVar("building", default=False)


def reviewing_layers(
    initialize: Callable[Concatenate[VllmConfig, _P], Module],
) -> Callable[..., Module]:
    """Decorate `initialize_model`. A model that builds another within it is reviewed as one."""

    @functools.wraps(initialize)
    def build(vllm_config: VllmConfig, *args: _P.args, **kwargs: _P.kwargs) -> Module:
        if is_pending() or not _may_be_ours(vllm_config):
            return initialize(vllm_config, *args, **kwargs)
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

        token = _building.set(True)
        try:
            model = initialize(vllm_config, *args, **kwargs)
        finally:
            _building.reset(token)
        with set_current_vllm_config(vllm_config):
            _review(model, vllm_config)
        record_metadata_for_reloading(model)
        return model

    return build


def is_pending() -> bool:
    """Whether a model is being built, whose layers will be settled together."""
    return _building.get()


def _may_be_ours(config: VllmConfig) -> bool:
    from vllm.config import VllmConfig

    # Upstream's tests pass a bare namespace for the config.
    return isinstance(config, VllmConfig) and (
        isinstance(config.quant_config, names.NeedsGemLite) or resolve.is_requested(config)
    )


def _review(model: Module, config: VllmConfig) -> None:
    from vllm_gemlite.backend import outcomes
    from vllm_gemlite.methods import exemptions
    from vllm_gemlite.methods.presets import PresetConfig

    preset = config.quant_config
    exempt: dict[Module, str] = {}
    if isinstance(preset, PresetConfig):
        exempt = exemptions.in_model(model, preset.leaves_towers)
    for layer, decision in decisions.among(model.modules()):
        outcomes.settle(layer, decision, exempt.get(layer))
    if isinstance(preset, PresetConfig):
        _note_unoffered(model, exempt)


def _note_unoffered(model: Module, exempt: dict[Module, str]) -> None:
    """Record the layers and experts that the model builds without its quantization config."""
    from torch.nn import Linear
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.models.utils import PPMissingLayer

    for name, layer in model.named_modules():
        if decisions.find(layer) or isinstance(layer, PPMissingLayer):
            continue
        if isinstance(layer, RoutedExperts):
            prefix = layer.layer_name
        elif isinstance(layer, LinearBase):
            prefix = layer.prefix
        elif isinstance(layer, Linear):
            prefix = name
        else:
            continue
        cause = exempt.get(layer, "the model never quantizes it")
        decisions.attach(layer, prefix or name).outcome = decisions.Left(cause, in_16_bits=True)
