"""Our quantization methods, for vLLM's list. It is made early, so their classes come late."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_gemlite.quantization import names

if TYPE_CHECKING:
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

GEMLITE_METHODS = [names.HQQ, names.GPTQ, names.SAVED, *names.PRESETS]


def gemlite_configs() -> dict[str, type[QuantizationConfig]]:
    """The config class of each of `GEMLITE_METHODS`."""
    from vllm_gemlite.quantization import gptq, hqq, online, saved

    checkpoints = hqq.HQQConfig, gptq.GemLiteGPTQConfig, saved.SavedConfig
    return dict(zip(GEMLITE_METHODS, [*checkpoints, *online.CONFIGS.values()], strict=True))
