"""Quantize a 16-bit checkpoint as it loads: `--quantization PRESET`."""

from typing import ClassVar, cast

import torch
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from vllm_gemlite.formats import quantizers
from vllm_gemlite.formats.catalog import FORMATS, MIN_CAPABILITY, Format, Operands
from vllm_gemlite.layers import shape, state, weight_checks
from vllm_gemlite.linear.base import tensor, unsupported_reason
from vllm_gemlite.quantization import names, plugin_env
from vllm_gemlite.quantization.method import GemLiteLinearMethod

_SKIPPED_BY_DEFAULT = ["lm_head", "visual", "vision"]


class PresetConfig(names.NeedsGemLite, OnlineQuantizationConfig):
    """vLLM wants a class for each name, so `CONFIGS` has a subclass for each preset."""

    preset: ClassVar[str]

    def __init__(self, args: QuantizationConfigArgs | None = None) -> None:
        args = args or QuantizationConfigArgs()
        if args.linear or args.targets:
            raise ValueError(
                f"--quantization {self.preset} sets the format of linear layers, "
                "so --quantization-config can have only `ignore` and `moe`."
            )
        # vLLM's class insists on one of its own settings. No targets is such a one.
        super().__init__(
            QuantizationConfigArgs(
                moe=args.moe, ignore=args.ignore, targets=None if args.moe else {}
            )
        )
        skipped = plugin_env.listed(plugin_env.SKIP_MODULES)
        self.skipped = _SKIPPED_BY_DEFAULT if skipped is None else skipped

    def __reduce__(self) -> tuple[object, ...]:
        """A config is pickled on its way to the workers, and pickle cannot find the subclass."""
        return _blank_config, (self.preset,), vars(self)

    @classmethod
    def get_name(cls) -> QuantizationMethods:
        return cast(QuantizationMethods, cls.preset)

    @classmethod
    def get_min_capability(cls) -> int:
        return MIN_CAPABILITY

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if not isinstance(layer, LinearBase):
            return super().get_quant_method(layer, prefix)
        if self._is_skipped(prefix):
            state.record_fallback(layer, "skipped, so left in 16 bits")
            return UnquantizedLinearMethod()
        name, group = names.PRESETS[self.preset]
        format, dtype = FORMATS[name], layer.params_dtype
        if reason := unsupported_reason(format, dtype, optional=False):
            raise ValueError(f"{reason}.")
        if reason := unsupported_reason(format, dtype, shape.k_and_n(layer), group, optional=False):
            state.record_fallback(layer, f"{reason}, so left in 16 bits")
            return UnquantizedLinearMethod()
        return GemLiteLoadTimeLinearMethod(format, group)

    def _is_skipped(self, prefix: str) -> bool:
        return bool(set(self.skipped) & set(prefix.split("."))) or should_ignore_layer(
            prefix, self.ignored_layers, self.packed_modules_mapping, use_fnmatch=True
        )


class GemLiteLoadTimeLinearMethod(GemLiteLinearMethod, OnlineLinearBase):
    """vLLM creates the weight on the meta device, and calls us as soon as it has all arrived."""

    activation_quant_key = None
    parameter_names = ("weight", "weight_scale", "weight_zero_point", "weight_global_scale")
    zeros_kind = "float"

    def __init__(self, format: Format, group: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.format, self.group = format, group

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        # vLLM calls again once the whole model is in. A reload brings a new 16-bit weight.
        if tensor(layer, "weight").dtype in (torch.float16, torch.bfloat16):
            super().process_weights_after_loading(layer)

    def read(self, layer: torch.nn.Module) -> Operands:
        assert isinstance(layer, LinearBase)
        own, weight = self.claim(layer), tensor(layer, "weight").data
        if not self._stored and not weight_checks.is_dummy_load():
            arrived = "weight" in dict(get_layerwise_info(layer).loaded_weights)
            weight_checks.check_complete(layer, own, [] if arrived else ["weight"])
        weight_checks.check_finite({"weight": weight}, own)
        return quantizers.quantize(weight, self.format, self.group, shape.widths(layer))


CONFIGS: dict[str, type[PresetConfig]] = {
    preset: type(preset.upper(), (PresetConfig,), {"preset": preset, "__module__": __name__})
    for preset in names.PRESETS
}


def _blank_config(preset: str) -> PresetConfig:
    return CONFIGS[preset].__new__(CONFIGS[preset])
