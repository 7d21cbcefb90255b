"""GPTQ, AWQ and HQQ layers. vLLM's methods turn away what Marlin lacks, whatever the backend."""

from collections.abc import Callable
from typing import cast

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
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.utils import retire_parameter

from vllm_gemlite.formats import packing
from vllm_gemlite.formats.catalog import FORMATS, Operands
from vllm_gemlite.layers import decisions, shape
from vllm_gemlite.layers.decisions import Declined
from vllm_gemlite.layers.shape import Layer
from vllm_gemlite.linear.base import tensor, unsupported_reason
from vllm_gemlite.linear.repacking import one_zero_point
from vllm_gemlite.methods import names
from vllm_gemlite.methods.method import GemLiteLinearMethod

_LAYOUTS = ("gptq", "gptq_v2", "awq", "hqq")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word AWQ puts each of eight outputs."""


@register_weight_loader_v2_supported_method
class GemLitePackedLinearMethod(GemLiteLinearMethod):
    parameter_names = ("qweight", "scales", "qzeros")

    def __init__(self, layout: str, bits: int, group: int, symmetric: bool = False) -> None:
        self.layout, self.group, self.symmetric = layout, group, symmetric
        self.format = FORMATS[f"uint{bits}.a16"]
        self.zeros_kind = "float" if layout == "hqq" else "integer"
        if symmetric:
            self.zeros_kind = "symmetric"

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: object,
    ) -> None:
        inputs, outputs = input_size_per_partition, sum(output_partition_sizes)
        per_word = self.format.per_word

        def add(name: str, rows: int, packed_dim: int | None, whole_row: bool = False) -> None:
            """A scale for the whole row is the same on every rank, so it has no input dimension."""
            options = {"output_dim": 1, "weight_loader": extra_weight_attrs["weight_loader"]}
            options |= {} if whole_row else {"input_dim": 0}
            size, kind = [rows, outputs], _PARAMETERS[packed_dim is not None, whole_row]
            if packed_dim is not None:
                size[packed_dim] //= per_word
                options |= {"packed_dim": packed_dim, "packed_factor": per_word}
            data = torch.empty(size, dtype=params_dtype if packed_dim is None else torch.int32)
            layer.register_parameter(name, kind(data=data, **options))

        groups, whole_row = (1, True) if self.group == -1 else (inputs // self.group, False)
        add("qweight", inputs, 1 if self.layout == "awq" else 0)
        add("scales", groups, None, whole_row)
        add("qzeros", groups, None if self.layout == "hqq" else 1, whole_row)

    def unused_parameters(self) -> tuple[str, ...]:
        return ("qzeros",) if self.symmetric else ()

    def read(self, layer: torch.nn.Module) -> Operands:
        bits = self.format.bits
        weight, scales, zeros = (tensor(layer, name).data for name in self.parameter_names)
        if self.layout == "awq":
            weight = packing.pack(_unpack_awq(weight).T, bits).T.contiguous()
        if self.symmetric:
            retire_parameter(layer, "qzeros")
            return Operands(weight, scales, one_zero_point(2 ** (bits - 1), weight))
        if self.layout == "hqq":
            return Operands(weight, scales, zeros)
        if self.layout == "gptq":
            # Version 1 takes 1 from each zero point, in one subtraction from the whole word.
            zeros = zeros + (2**32 - 1) // (2**bits - 1)
        zeros = _unpack_awq(zeros) if self.layout == "awq" else packing.unpack(zeros, bits)
        return Operands(weight, scales, zeros.to(scales.dtype))


_PARAMETERS: dict[tuple[bool, bool], Callable[..., parameter.BasevLLMParameter]] = {
    (True, False): parameter.PackedvLLMParameter,
    (True, True): parameter.PackedColumnParameter,
    (False, False): parameter.GroupQuantScaleParameter,
    (False, True): parameter.ChannelQuantScaleParameter,
}


def _unpack_awq(words: torch.Tensor) -> torch.Tensor:
    return packing.unpack(words, 4).view(len(words), -1, 8)[..., _AWQ_PLACES].flatten(1)


def method_for(
    layer: Layer, layout: str, bits: int, group: int, symmetric: bool, optional: bool
) -> GemLitePackedLinearMethod | None:
    """Our method, or None if vLLM has to take the layer. Raises `Declined` if it cannot either."""
    cause = _refusal(layer, layout, bits, group, optional)
    if cause is None:
        return GemLitePackedLinearMethod(layout, bits, group, symmetric)
    if not optional:
        raise Declined(f"{cause}, and vLLM has no other kernel for this checkpoint")
    decisions.note_refusal(cause)
    return None


def _refusal(layer: Layer, layout: str, bits: int, group: int, optional: bool) -> str | None:
    format = FORMATS.get(f"uint{bits}.a16")
    if format is None:
        return f"gemlite needs weights of 1, 2, 4 or 8 bits, not {bits}"
    if layout not in _LAYOUTS:
        return f"gemlite cannot read the checkpoint format {layout!r}"
    if layout == "awq" and bits != 4:
        return f"gemlite needs AWQ's weights in 4 bits, not {bits}"
    widths = shape.widths(layer)
    if layout != "hqq" and any(width % format.per_word for width in widths):
        return f"{bits}-bit zero points come {format.per_word} to a word, and {widths} splits one"
    # An lm_head does not know its type yet.
    dtype = layer.params_dtype if isinstance(layer, LinearBase) else None
    return unsupported_reason(format, dtype, shape.k_and_n(layer), group, optional)


def gptq_method(
    config: AutoGPTQConfig, layer: torch.nn.Module, prefix: str, optional: bool
) -> QuantizeMethodBase | None:
    """Our method, or vLLM's for an unquantized layer. Raises if we decline and are not optional."""

    def choose(settings: AutoGPTQConfig) -> GemLitePackedLinearMethod | None:
        assert isinstance(layer, Layer)
        stated, bits, group = settings.full_config, settings.weight_bits, settings.group_size
        layout = str(stated.get("checkpoint_format") or stated.get("format") or "gptq").lower()
        return method_for(layer, layout, bits, group, settings.is_sym, optional)

    # vLLM works out the layer's own settings, and only ever calls the class that it is given.
    method = get_linear_quant_method(config, layer, prefix, cast(type, choose))
    return cast(QuantizeMethodBase | None, method)


def is_requested_for(config: QuantizationConfig) -> bool:
    """Whether gemlite has been asked for, for this checkpoint's packed integers."""
    return (
        _get_linear_backend(quantization="mixed_precision") == "gemlite"
        and config.online_quantization_config is None
        and "GemLiteLinearKernel" not in envs.VLLM_DISABLED_KERNELS
    )


def gemlite_method_for(
    config: QuantizationConfig, layer: torch.nn.Module, prefix: str
) -> GemLitePackedLinearMethod | None:
    """Our method for a GPTQ or AWQ layer, if gemlite has been asked for and takes it."""
    if (
        not isinstance(layer, LinearBase | ParallelLMHead)
        or isinstance(config, names.NeedsGemLite)
        or not is_requested_for(config)
    ):
        return None
    if isinstance(config, AutoGPTQConfig):
        method = gptq_method(config, layer, prefix, optional=True)
        return method if isinstance(method, GemLitePackedLinearMethod) else None
    if isinstance(config, AutoAWQConfig) and config.zero_point:
        return _awq_method(config, layer, prefix)
    return None


def _awq_method(
    config: AutoAWQConfig, layer: Layer, prefix: str
) -> GemLitePackedLinearMethod | None:
    if isinstance(layer, ParallelLMHead) and not config.lm_head_quantized:
        return None
    skipped, fused = config.modules_to_not_convert, config.packed_modules_mapping
    if is_layer_skipped(prefix, skipped, fused, match_mode="substring"):
        return None
    bits, group = config.weight_bits, config.group_size
    return method_for(layer, "awq", bits, group, symmetric=False, optional=True)
