"""Once a worker's models are loaded: get the kernels ready, and say which took what."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from vllm.logger import init_logger

from vllm_gemlite.layers import decisions

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM's log settings apply to loggers under its own name only.
logger = init_logger(f"vllm.{__name__}")


def start_gemlite(
    config: VllmConfig, device: torch.device | None, models: Iterable[torch.nn.Module | None]
) -> None:
    """Prepare the models' layers. This precedes torch.compile and the capture of CUDA graphs."""
    modules = dict.fromkeys(each for model in filter(None, models) for each in model.modules())
    layers = [module for module in modules if decisions.find(module)]
    if not layers and config.kernel_config.linear_backend != "gemlite":
        return
    from vllm.distributed import get_tensor_model_parallel_rank

    from vllm_gemlite.backend import memory, summary, warm_up

    is_rank_zero = get_tensor_model_parallel_rank() == 0
    _check_patterns(config, layers)
    ready = warm_up.prepare(layers, config, device or torch.device("cpu"), is_rank_zero)
    config.kernel_config.gemlite_layers_digest = summary.digest(layers)
    if is_rank_zero:
        sizes = memory.measure(modules)
        logger.info("%s %s", summary.line(layers), sizes.sentence())
        if config.quant_config is not None and (warning := sizes.warning()):
            logger.warning("%s", warning)
        if warning := _two_bits_warning(config):
            logger.warning("%s", warning)
        if ready:
            logger.info("%s", ready)


def _two_bits_warning(config: VllmConfig) -> str | None:
    from vllm_gemlite.methods.presets import PresetConfig

    preset = config.quant_config
    if not isinstance(preset, PresetConfig):
        return None
    if all(setting.format != "uint2.a16" for setting in (preset.default, *preset.targets.values())):
        return None
    return (
        "A16W2_INT2_HQQ ruins most models, which then write nonsense. Use A16W4_INT4, or see what "
        "is left of this one with `python -m vllm_gemlite quantize`."
    )


def _check_patterns(config: VllmConfig, layers: list[torch.nn.Module]) -> None:
    """Raise if an entry of `ignore` or `targets` is of no use. A pipeline's stage cannot tell."""
    from vllm_gemlite.methods.presets import PresetConfig

    preset = config.quant_config
    if isinstance(preset, PresetConfig) and config.parallel_config.pipeline_parallel_size == 1:
        preset.check_patterns(layers)
