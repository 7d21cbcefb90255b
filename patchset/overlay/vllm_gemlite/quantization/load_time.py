"""Quantize a 16-bit checkpoint as it loads: `--quantization PRESET`."""

from typing import Any, ClassVar

import torch
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.utils import replace_parameter

from vllm_gemlite.engine import integrity, ledger, variables
from vllm_gemlite.kernels import quantizers
from vllm_gemlite.kernels.formats import FORMATS, MIN_CAPABILITY, Format, Operands
from vllm_gemlite.linear.multiplier import obstacle, verdict
from vllm_gemlite.quantization import names
from vllm_gemlite.quantization.method import MultiplierMethod, layer_shape

_SKIPPED_BY_DEFAULT = ["lm_head", "visual", "vision"]
_PARAMETERS = ("weight", "weight_scale", "weight_zero_point", "weight_global_scale")
"""Names for the first four operands."""


class PresetConfig(OnlineQuantizationConfig):
    needs_gemlite = True
    preset: ClassVar[str]

    def __init__(self, args: QuantizationConfigArgs | None = None) -> None:
        args = args or QuantizationConfigArgs()
        if args.linear or args.targets:
            raise ValueError(
                f"--quantization {self.preset} sets the format of linear layers, "
                "so --quantization-config can have only `ignore` and `moe`."
            )
        # vLLM's class insists on one of its own settings. No targets is such a one.
        targets: Any = None if args.moe else {}
        super().__init__(QuantizationConfigArgs(moe=args.moe, ignore=args.ignore, targets=targets))
        skipped = variables.listed(variables.SKIP_MODULES)
        self.skipped = _SKIPPED_BY_DEFAULT if skipped is None else skipped

    @classmethod
    def get_name(cls) -> Any:
        return cls.preset

    @classmethod
    def get_min_capability(cls) -> int:
        return MIN_CAPABILITY

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase):
            return super().get_quant_method(layer, prefix)
        name, group = names.PRESETS[self.preset]
        format, dtype = FORMATS[name], layer.params_dtype
        if set(self.skipped) & set(prefix.split(".")) or should_ignore_layer(
            prefix, self.ignored_layers, self.packed_modules_mapping, use_fnmatch=True
        ):
            verdict("skipped, so left in 16 bits")
        elif reason := obstacle(format, dtype, optional=False):
            raise ValueError(f"{reason}.")
        elif reason := obstacle(format, dtype, layer_shape(layer), group, optional=False):
            verdict(f"{reason}, so left in 16 bits")
        else:
            return GemLiteLoadTimeLinearMethod(format, group)
        return UnquantizedLinearMethod()


class GemLiteLoadTimeLinearMethod(MultiplierMethod, OnlineLinearBase):
    """vLLM creates the weight on the meta device, and calls us as soon as it has all arrived."""

    activation_quant_key = None

    def __init__(self, format: Format, group: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.format, self.group = format, group
        self.claim()

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM calls again once the whole model is in, and removes the mark before a reload.
        if not getattr(layer, "_already_called_process_weights_after_loading", False):
            entry = ledger.of(layer)
            entry.arrived["weight"] = "weight" in dict(get_layerwise_info(layer).loaded_weights)
            super().process_weights_after_loading(layer)
            layer._already_called_process_weights_after_loading = True

    def convert(self, layer: Any) -> None:
        weight = layer.weight.data
        integrity.check_finite({"weight": weight}, ledger.of(layer))
        operands = quantizers.quantize(weight, self.format, self.group, layer.logical_widths)
        for name, tensor in zip(_PARAMETERS, operands, strict=False):
            if tensor is not None:
                replace_parameter(layer, name, tensor)

    def operands(self, layer: Any) -> Operands:
        return Operands(
            layer.weight,
            layer.weight_scale,
            *[getattr(layer, name, None) for name in _PARAMETERS[2:]],
        )


CONFIGS = {
    preset: type(preset.upper(), (PresetConfig,), {"preset": preset, "__module__": __name__})
    for preset in names.PRESETS
}
# A config is pickled on its way to the workers, and pickle finds a class by its name.
globals().update({config.__name__: config for config in CONFIGS.values()})
