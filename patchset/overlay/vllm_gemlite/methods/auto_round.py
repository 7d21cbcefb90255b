"""Integer weights in auto-round's own format, which vLLM calls INC."""

from typing import Any, ClassVar, cast

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.inc.config_parser import INCLayerConfig
from vllm.model_executor.layers.quantization.utils.marlin_utils import MARLIN_SUPPORTED_GROUP_SIZES

from vllm_gemlite.layers.decisions import NO_EXPERTS, Declined
from vllm_gemlite.layers.shape import Layer
from vllm_gemlite.methods import names, packed
from vllm_gemlite.methods.packed import GemLitePackedLinearMethod

_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}
"""For each `packing_format`, the format whose tensors it has."""
_USER_NAMES = (None, "auto-round", "inc", names.AUTO_ROUND)


class GemLiteAutoRoundConfig(names.NeedsGemLite, INCConfig):
    """For a checkpoint that stock vLLM refuses."""

    SUPPORTED_FORMATS: ClassVar[set[str]] = set(_LAYOUTS)  # type: ignore[misc]

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> QuantizationMethods | None:
        if hf_quant_cfg.get("quant_method") != "auto-round" or user_quant not in _USER_NAMES:
            return None
        base: dict[str, Any] = {"bits": 4, "sym": True, "group_size": -1, "data_type": "int"}
        base |= hf_quant_cfg
        packing = base.get("packing_format") or cls.DEFAULT_INT_PACKING_FORMAT
        if base["data_type"] != "int" or packing not in _LAYOUTS:
            return None
        settings = [base, *(base | rule for rule in (base.get("extra_config") or {}).values())]
        taken = (_stock_takes(packing, it["bits"], it["group_size"], it["sym"]) for it in settings)
        if user_quant == names.AUTO_ROUND or not all(taken):
            return cast(QuantizationMethods, names.AUTO_ROUND)
        return None

    def _validate_int_quantization(self) -> None:
        if not isinstance(self.group_size, int):
            raise ValueError(f"Integer weights need one group size, not {self.group_size}.")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, RoutedExperts):
            settings = self.config_parser.resolve(layer, prefix)
            if settings.quantized and _LAYOUTS[settings.packing_format] == "gptq_v2":
                packing = settings.packing_format
                raise Declined(
                    f"{NO_EXPERTS}, and vLLM's cannot read the packing format {packing!r}"
                )
        return cast(QuantizeMethodBase | None, super().get_quant_method(layer, prefix))


def auto_round_method(
    config: INCConfig, layer: torch.nn.Module, settings: INCLayerConfig
) -> GemLitePackedLinearMethod | None:
    """Our method for a layer with these settings, if gemlite is wanted and takes it.

    Raises if neither gemlite nor vLLM does.
    """
    is_needed = isinstance(config, GemLiteAutoRoundConfig)
    if not is_needed and not packed.is_requested_for(config):
        return None
    assert isinstance(layer, Layer)
    assert isinstance(settings.group_size, int)
    layout, bits, group = _LAYOUTS[settings.packing_format], settings.bits, settings.group_size
    optional = _stock_takes(settings.packing_format, bits, group, settings.sym)
    return packed.method_for(layer, layout, bits, group, settings.sym, optional)


def _stock_takes(packing: str, bits: int, group: int, symmetric: bool) -> bool:
    """vLLM gives GPTQ's 4 and 8 bits to Marlin alone, and the other widths to Humming."""
    if bits >= 16:
        return True
    if _LAYOUTS[packing] == "gptq" and bits in (4, 8):
        return symmetric and group in MARLIN_SUPPORTED_GROUP_SIZES
    return packing in INCConfig.SUPPORTED_FORMATS
