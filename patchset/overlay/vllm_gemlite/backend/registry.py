"""Our quantization methods, for vLLM's list. It is made early, so their classes come late."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_gemlite.methods import names

if TYPE_CHECKING:
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

GEMLITE_METHODS = [names.HQQ, names.GPTQ, names.AUTO_ROUND, names.SAVED, *names.PRESETS]


def gemlite_configs() -> dict[str, type[QuantizationConfig]]:
    """The config class of each of `GEMLITE_METHODS`."""
    from vllm_gemlite.methods import auto_round, gptq, hqq, presets, saved

    return {
        names.HQQ: hqq.HQQConfig,
        names.GPTQ: gptq.GemLiteGPTQConfig,
        names.AUTO_ROUND: auto_round.GemLiteAutoRoundConfig,
        names.SAVED: saved.SavedConfig,
        **presets.CONFIGS,
    }
