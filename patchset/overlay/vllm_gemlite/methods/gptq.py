"""GPTQ checkpoints that stock vLLM refuses: 2 bits, zero points, or a group that Marlin lacks."""

from collections.abc import Iterator
from typing import Any, ClassVar, cast

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.utils.marlin_utils import MARLIN_SUPPORTED_GROUP_SIZES
from vllm.scalar_type import ScalarType

from vllm_gemlite.layers.decisions import NO_EXPERTS, Declined
from vllm_gemlite.methods import names, packed

_USER_NAMES = (None, "gptq", "gptq_marlin", "auto_gptq", "marlin", names.GPTQ)


class GemLiteGPTQConfig(names.NeedsGemLite, AutoGPTQConfig):
    # Widths that gemlite lacks too are refused layer by layer, where the message can name one.
    TYPE_MAP: ClassVar[dict[tuple[int, bool], ScalarType]] = {  # type: ignore[misc]
        (bits, symmetric): ScalarType.uint(bits, 2 ** (bits - 1) if symmetric else 0)
        for bits in range(1, 9)
        for symmetric in (False, True)
    }

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> QuantizationMethods | None:
        if hf_quant_cfg.get("quant_method", "").lower() != "gptq" or user_quant not in _USER_NAMES:
            return None
        if user_quant == names.GPTQ or not all(map(_stock_takes, _settings(hf_quant_cfg))):
            return cast(QuantizationMethods, names.GPTQ)
        return None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, RoutedExperts):
            kinds = {(each["bits"], each["sym"]) for each in _settings(self.full_config)}
            if not kinds <= AutoGPTQConfig.TYPE_MAP.keys():
                raise Declined(f"{NO_EXPERTS}, and vLLM's need symmetric GPTQ in 4 or 8 bits")
            return super().get_quant_method(layer, prefix)
        return packed.gptq_method(self, layer, prefix, optional=False)


def _settings(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The checkpoint's settings, and those of each rule for some of its layers."""
    base = {"bits": 4, "sym": True, "group_size": -1} | config
    yield base
    for pattern, rule in (config.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and isinstance(rule, dict):
            yield base | rule


def _stock_takes(settings: dict[str, Any]) -> bool:
    any_group = envs.VLLM_BATCH_INVARIANT
    return (settings["bits"], settings["sym"]) in AutoGPTQConfig.TYPE_MAP and (
        any_group or settings["group_size"] in MARLIN_SUPPORTED_GROUP_SIZES
    )
