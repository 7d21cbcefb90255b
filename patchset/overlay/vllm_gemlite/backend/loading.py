"""Follow a model as vLLM creates its weights and reads them.

vLLM's layers import this module, so it imports the rest of vLLM late.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING

from vllm_gemlite.layers import decisions
from vllm_gemlite.layers.decisions import Decision
from vllm_gemlite.methods import names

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
    decision = decisions.find(layer)
    if decision is None:
        return layer.quant_method.create_weights
    return functools.partial(_create_checked_weights, layer, decision)


def _create_checked_weights(
    layer: Layer,
    decision: Decision,
    /,
    *args: object,
    weight_loader: Callable[..., object],
    **kwargs: object,
) -> None:
    """Create the weights, which is when most methods choose their kernel."""
    from vllm_gemlite.backend import outcomes, review
    from vllm_gemlite.layers.weight_checks import Arrivals
    from vllm_gemlite.methods import load_time

    decision.method = method = layer.quant_method
    # vLLM fills a parameter on the meta device later, through a loader that it must know.
    if not method.uses_meta_device:
        decision.arrivals = arrivals = Arrivals(layer, decision, weight_loader)
        weight_loader = arrivals.loader
    create: Callable[..., None] = method.create_weights
    with decision.deciding(layer):
        create(*args, weight_loader=weight_loader, **kwargs)
    if isinstance(method, load_time.GemLiteLoadTimeLinearMethod):
        load_time.defer_quantization(layer, weight_loader)
    if not review.is_pending():
        outcomes.settle(layer, decision)


def load_completely(model: Module, model_config: ModelConfig, weights: Weights) -> set[str] | None:
    """Run the model's `load_weights`. Under a preset, raise if that leaves anything unloaded."""
    from vllm.config import ModelConfig

    load_weights: Callable[[Iterable[tuple[str, Tensor]]], set[str] | None]
    load_weights = model.load_weights  # type: ignore[assignment]
    # Upstream's tests pass a bare namespace for the config.
    method = model_config.quantization if isinstance(model_config, ModelConfig) else None
    if method not in (*names.PRESETS, names.SAVED):
        return load_weights(weights)
    from vllm_gemlite.layers import completeness, weight_checks

    if not weight_checks.tracks_weights():
        return load_weights(weights)
    return completeness.load(model, model_config, lambda: load_weights(weights))


def check_loaded(model: Module) -> None:
    """Raise if the checkpoint lacked a tensor for one of our layers. Only the first load counts."""
    records = (decision for _, decision in decisions.among(model.modules()))
    watched = [decision.arrivals for decision in records if decision.arrivals]
    # Some loaders, such as `dummy` and `sharded_state`, fill parameters without a weight loader.
    any_arrived = any(any(arrivals.expected.values()) for arrivals in watched)
    for arrivals in watched:
        if any_arrived:
            arrivals.check()
        arrivals.expected.clear()


def _calibrate(loader: DefaultModelLoader, model_config: ModelConfig, model: Module) -> None:
    from vllm_gemlite.methods import calibrating

    calibrating.calibrate(model, loader, model_config)


def reading_hqq(get_all_weights: GetAllWeights) -> GetAllWeights:
    """Decorate the default loader's `get_all_weights`: calibrate, or convert HQQ's tensors."""

    @functools.wraps(get_all_weights)
    def read(loader: DefaultModelLoader, model_config: ModelConfig, model: Module) -> Weights:
        from vllm.config import ModelConfig

        weights = get_all_weights(loader, model_config, model)
        # Upstream's tests pass a bare namespace for the config.
        method = model_config.quantization if isinstance(model_config, ModelConfig) else None
        if method in names.PRESETS:
            _calibrate(loader, model_config, model)
        if method not in (names.HQQ, names.SAVED):
            return weights
        from vllm_gemlite.methods import hqq_metadata, hqq_weights, saved, saved_record

        if method == names.SAVED:
            stated = model_config.model_arch_config.quantization_config
            return saved.convert(weights, saved_record.read(stated or {}))
        layers = hqq_metadata.read_layers(model_config.model, model_config.revision)
        return hqq_weights.convert(weights, layers)

    return read
