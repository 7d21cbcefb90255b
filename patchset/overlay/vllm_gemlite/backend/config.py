"""Settle gemlite's options in `VllmConfig`, which takes them to every worker, however started."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vllm_gemlite.formats import plugin_formats
from vllm_gemlite.methods import hqq_metadata, names, plugin_env

if TYPE_CHECKING:
    from vllm.config import KernelConfig, ModelConfig, VllmConfig


def configure_gemlite(config: VllmConfig) -> None:
    """Apply the plugin's variables, check the options, and notice an HQQ checkpoint."""
    _configure_kernels(config.kernel_config)
    model = config.model_config
    if model is not None and model.quantization is None and config.quant_config is None:
        model.quantization = _implied_quantization(model)
    if model is not None:
        _check_preset(model, config.kernel_config)


def _configure_kernels(kernels: KernelConfig) -> None:
    """A backend that is named outright wins over the plugin's variables."""
    if os.getenv(plugin_env.ENABLE, "0") != "0" and kernels.linear_backend == "auto":
        wanted = plugin_env.listed(plugin_env.ENABLE_LIST)
        plugin_formats.check(wanted or [], plugin_env.ENABLE_LIST)
        kernels.linear_backend = "gemlite"
        if kernels.gemlite_formats is None:
            kernels.gemlite_formats = plugin_formats.NAMES.copy() if wanted is None else wanted
    plugin_formats.check(kernels.gemlite_formats or [], "kernel_config.gemlite_formats")
    if kernels.gemlite_autotune not in ("off", "fast", "max"):
        raise ValueError(f"gemlite_autotune is off, fast or max, not {kernels.gemlite_autotune!r}.")
    if kernels.gemlite_kernels not in ("auto", "gemlite"):
        raise ValueError(f"gemlite_kernels is auto or gemlite, not {kernels.gemlite_kernels!r}.")


def _check_preset(model: ModelConfig, kernels: KernelConfig) -> None:
    from vllm.config.quantization import QuantizationConfigArgs

    if model.quantization in (*names.PRESETS, names.SAVED):
        if kernels.monokernel:
            raise ValueError("--monokernel reads weights itself, and cannot read gemlite's.")
    elif isinstance(model.quantization_config, QuantizationConfigArgs):
        for pattern, target in (model.quantization_config.targets or {}).items():
            if names.is_preset(target):
                raise ValueError(
                    f"targets[{pattern}] is {target}, so --quantization must name a preset too."
                )


def _implied_quantization(model: ModelConfig) -> str | None:
    if hqq_metadata.is_undeclared_hqq(model.model, model.revision):
        return names.HQQ
    preset = os.getenv(plugin_env.PRESET)
    if preset and preset.lower() not in names.PRESETS:
        known = ", ".join(names.PRESETS).upper()
        raise ValueError(
            f"{plugin_env.PRESET} is {preset!r}. It takes one of {known}. "
            f"{names.did_you_mean(preset)}"
        )
    return preset.lower() if preset else None
