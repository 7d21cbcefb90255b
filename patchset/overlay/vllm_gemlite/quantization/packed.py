"""GPTQ, AWQ and HQQ layers. vLLM's methods turn away what Marlin lacks, whatever the backend."""

from typing import Any

import torch
from vllm import envs
from vllm.model_executor import parameter
from vllm.model_executor.kernels.linear import _get_linear_backend
from vllm.model_executor.layers.linear import (
    LinearBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.utils import replace_parameter, retire_parameter

from vllm_gemlite.kernels import packing
from vllm_gemlite.kernels.formats import FORMATS, Operands
from vllm_gemlite.linear.mixed_precision import ZERO_POINT, add_zero_point
from vllm_gemlite.linear.multiplier import obstacle, verdict
from vllm_gemlite.quantization.method import MultiplierMethod, layer_shape

_LAYOUTS = ("gptq", "gptq_v2", "awq", "hqq")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word AWQ puts each of eight outputs."""


@register_weight_loader_v2_supported_method
class GemLitePackedLinearMethod(MultiplierMethod):
    def __init__(self, layout: str, bits: int, group: int, symmetric: bool = False) -> None:
        self.layout, self.group, self.symmetric = layout, group, symmetric
        self.format = FORMATS[f"uint{bits}.a16"]
        self.claim()

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        inputs, outputs = input_size_per_partition, sum(output_partition_sizes)
        per_word = self.format.per_word

        def add(name: str, rows: int, packed_dim: int | None, whole_row: bool = False) -> None:
            """A scale for the whole row is the same on every rank, so it has no input dimension."""
            options = {"output_dim": 1, "weight_loader": extra_weight_attrs["weight_loader"]}
            options |= {} if whole_row else {"input_dim": 0}
            shape, kind = [rows, outputs], _PARAMETERS[packed_dim is not None, whole_row]
            if packed_dim is not None:
                shape[packed_dim] //= per_word
                options |= {"packed_dim": packed_dim, "packed_factor": per_word}
            data = torch.empty(shape, dtype=params_dtype if packed_dim is None else torch.int32)
            layer.register_parameter(name, kind(data=data, **options))

        groups, whole_row = (1, True) if self.group == -1 else (inputs // self.group, False)
        add("qweight", inputs, 1 if self.layout == "awq" else 0)
        add("scales", groups, None, whole_row)
        add("qzeros", groups, None if self.layout == "hqq" else 1, whole_row)

    def unused_parameters(self) -> tuple[str, ...]:
        return ("qzeros",) if self.symmetric else ()

    def convert(self, layer: Any) -> None:
        bits = self.format.bits
        if self.layout == "awq":
            codes = _unpack_awq(layer.qweight.data)
            replace_parameter(layer, "qweight", packing.pack(codes.T, bits).T.contiguous())
        if self.symmetric:
            retire_parameter(layer, "qzeros")
            add_zero_point(layer, 2 ** (bits - 1), layer.qweight)
        elif self.layout != "hqq":
            words = layer.qzeros.data
            if self.layout == "gptq":
                # Version 1 takes 1 from each zero point, in one subtraction from the whole word.
                words = words + (2**32 - 1) // (2**bits - 1)
            zeros = _unpack_awq(words) if self.layout == "awq" else packing.unpack(words, bits)
            replace_parameter(layer, "qzeros", zeros.to(layer.scales.dtype))

    def operands(self, layer: Any) -> Operands:
        zeros = getattr(layer, ZERO_POINT) if self.symmetric else layer.qzeros
        return Operands(layer.qweight, layer.scales, zeros)


_PARAMETERS: dict[tuple[bool, bool], Any] = {
    (True, False): parameter.PackedvLLMParameter,
    (True, True): parameter.PackedColumnParameter,
    (False, False): parameter.GroupQuantScaleParameter,
    (False, True): parameter.ChannelQuantScaleParameter,
}


def _unpack_awq(words: torch.Tensor) -> torch.Tensor:
    return packing.unpack(words, 4).view(len(words), -1, 8)[..., _AWQ_PLACES].flatten(1)


def packed_obstacle(layer: Any, layout: str, bits: int, group: int, optional: bool) -> str | None:
    if (format := FORMATS.get(f"uint{bits}.a16")) is None:
        return f"gemlite needs weights of 1, 2, 4 or 8 bits, not {bits}"
    if layout not in _LAYOUTS:
        return f"gemlite cannot read the checkpoint format {layout!r}"
    widths = getattr(layer, "output_partition_sizes", [])
    if layout != "hqq" and any(width % format.per_word for width in widths):
        return f"{bits}-bit zero points come {format.per_word} to a word, and {widths} splits one"
    dtype = getattr(layer, "params_dtype", None)
    return obstacle(format, dtype, layer_shape(layer), group, optional)


def gptq_method(config: Any, layer: Any, optional: bool) -> GemLitePackedLinearMethod | None:
    """`config` has this layer's own settings. Raises if gemlite declines and there is no choice."""
    stated = config.full_config
    layout = str(stated.get("checkpoint_format") or stated.get("format") or "gptq").lower()
    bits, group = config.weight_bits, config.group_size
    reason = packed_obstacle(layer, layout, bits, group, optional)
    if reason and not optional:
        raise ValueError(f"{reason}, and vLLM has no other kernel for this checkpoint.")
    takes, _ = verdict(reason)
    return GemLitePackedLinearMethod(layout, bits, group, config.is_sym) if takes else None


def instead_of_stock(config: Any, layer: Any, prefix: str) -> GemLitePackedLinearMethod | None:
    """Our method for a GPTQ or AWQ layer, if gemlite has been asked for and takes it."""
    if (
        not isinstance(layer, LinearBase)
        or getattr(config, "needs_gemlite", False)
        or config.online_quantization_config is not None
        or _get_linear_backend(quantization="mixed_precision") != "gemlite"
        or "GemLiteLinearKernel" in envs.VLLM_DISABLED_KERNELS
    ):
        return None
    if isinstance(config, AutoGPTQConfig):
        choose: Any = lambda own: gptq_method(own, layer, optional=True)  # noqa: E731
        method = get_linear_quant_method(config, layer, prefix, choose)
        return method if isinstance(method, GemLitePackedLinearMethod) else None
    if isinstance(config, AutoAWQConfig) and config.zero_point:
        skipped, fused = config.modules_to_not_convert, config.packed_modules_mapping
        if not is_layer_skipped(prefix, skipped, fused, match_mode="substring"):
            bits, group = config.weight_bits, config.group_size
            if verdict(packed_obstacle(layer, "awq", bits, group, optional=True))[0]:
                return GemLitePackedLinearMethod("awq", bits, group)
    return None
