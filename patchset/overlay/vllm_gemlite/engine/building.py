"""Follow each layer as vLLM builds it, when gemlite has been asked for or is needed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from vllm_gemlite.engine import ledger

_Resolve = TypeVar("_Resolve", bound=Callable[..., Any])


def offering_gemlite(resolve: _Resolve) -> _Resolve:
    """For `resolve_quant_method`. This is imported with it, so the rest is imported late."""

    @functools.wraps(resolve)
    def resolve_with_gemlite(quant_config: Any, layer: Any, prefix: str) -> Any:
        if not (getattr(quant_config, "needs_gemlite", None) is True or requested()):
            return resolve(quant_config, layer, prefix)
        from vllm_gemlite.quantization import packed

        entry = ledger.Entry(prefix or type(layer).__name__)
        entry.weight_only = _is_weight_only(quant_config, layer, prefix)
        with ledger.building(entry):
            method = packed.instead_of_stock(quant_config, layer, prefix)
            method = method or resolve(quant_config, layer, prefix)
        _follow(entry, layer, method)
        return method

    return cast(_Resolve, resolve_with_gemlite)


def requested() -> bool:
    from vllm.config import get_current_vllm_config_or_none

    kernels = getattr(get_current_vllm_config_or_none(), "kernel_config", None)
    overrides = getattr(kernels, "linear_backend_per_quant", None) or {}
    return "gemlite" in (getattr(kernels, "linear_backend", None), *overrides.values())


def _is_weight_only(config: Any, layer: Any, prefix: str) -> bool:
    """vLLM asks for FP4 activations with all MXFP4 weights from compressed-tensors."""
    scheme = config.get_scheme_dict(layer, prefix) if hasattr(config, "get_scheme_dict") else None
    return scheme is not None and scheme.get("input_activations") is None


def _follow(entry: ledger.Entry, layer: Any, method: Any) -> None:
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import (
        LinearBase,
        LinearMethodBase,
        UnquantizedLinearMethod,
    )

    if isinstance(layer, RoutedExperts):
        entry.otherwise = "gemlite has no kernels for mixtures of experts"
    elif isinstance(method, UnquantizedLinearMethod) and isinstance(layer, LinearBase):
        entry.otherwise = "not quantized"
    elif isinstance(method, LinearMethodBase) and not isinstance(method, UnquantizedLinearMethod):
        scheme = getattr(layer, "scheme", method)
        entry.otherwise = f"gemlite has no kernel for {type(scheme).__name__}"
        _follow_creation(entry, method)
    else:
        return
    ledger.entries[layer] = entry


def _follow_creation(entry: ledger.Entry, method: Any) -> None:
    from vllm_gemlite.engine import integrity

    create = method.create_weights

    def create_once(layer: Any, *args: Any, **kwargs: Any) -> None:
        method.create_weights = create
        entry.widths = list(getattr(layer, "output_partition_sizes", []))
        with ledger.building(entry):
            create(layer, *args, **kwargs)
        if entry.multiplier:
            integrity.watch(layer, entry)

    method.create_weights = create_once
