"""INT8 and FP8 weights. They stay as vLLM's methods leave them; only the scales are redone."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import (
    FP8ScaledMMLinearLayerConfig,
    Int8ScaledMMLinearLayerConfig,
)
from vllm.model_executor.utils import replace_parameter

from vllm_gemlite.engine import ledger
from vllm_gemlite.kernels.formats import BLOCK, FORMATS, Format, Operands
from vllm_gemlite.linear.multiplier import FormatKernel, obstacle, verdict

_SCALES = "gemlite_scales"


class GemLiteInt8LinearKernel(FormatKernel):
    format = FORMATS["int8.int8"]

    @classmethod
    def can_implement(cls, config: Int8ScaledMMLinearLayerConfig) -> tuple[bool, str | None]:
        if config.is_static_input_scheme or not config.input_symmetric:
            return verdict("gemlite's INT8 activations are dynamic and symmetric")
        return verdict(obstacle(cls.format))

    def convert(self, layer: Any) -> None:
        _spread_scales(layer, len(layer.weight))

    def operands(self, layer: Any) -> Operands:
        return Operands(layer.weight.t(), getattr(layer, _SCALES))


class GemLiteFp8LinearKernel(FormatKernel):
    @classmethod
    def _format(cls, config: FP8ScaledMMLinearLayerConfig) -> Format:
        return FORMATS["fp8.fp8_static" if config.activation_quant_key.scale.static else "fp8.fp8"]

    @classmethod
    def can_implement(cls, config: FP8ScaledMMLinearLayerConfig) -> tuple[bool, str | None]:
        if min(config.weight_quant_key.scale.group_shape) > 1:
            return verdict("gemlite takes FP8 blocks only with FP8 activations")
        return verdict(_fp8_obstacle(cls._format(config), config))

    def convert(self, layer: Any) -> None:
        _spread_scales(layer, layer.weight.shape[1])

    def operands(self, layer: Any) -> Operands:
        input_scale = layer.input_scale if self.format.activations == "fp8_static" else None
        return Operands(layer.weight, getattr(layer, _SCALES), input_scale=input_scale)


class GemLiteFp8WeightOnlyLinearKernel(GemLiteFp8LinearKernel):
    @classmethod
    def _format(cls, config: FP8ScaledMMLinearLayerConfig) -> Format:
        return FORMATS["fp8.a16"]

    @classmethod
    def executed_activation_key(cls, activation_quant_key: object) -> None:
        return None

    def unused_parameters(self) -> tuple[str, ...]:
        return ("input_scale",)


class GemLiteFp8As16BitLinearKernel(GemLiteFp8WeightOnlyLinearKernel):
    """With only A16W8_FP8 enabled, gemlite's plugin leaves dynamic FP8 activations in 16 bits."""

    @classmethod
    def can_implement(cls, config: FP8ScaledMMLinearLayerConfig) -> tuple[bool, str | None]:
        engine = get_current_vllm_config_or_none()
        unlisted = engine is None or engine.kernel_config.gemlite_formats is None
        if unlisted or config.activation_quant_key.scale.static:
            return False, "is for A16W8_FP8 and dynamic activations"
        return super().can_implement(config)


class GemLiteFp8BlockLinearKernel(FormatKernel):
    format = FORMATS["fp8_block.fp8_block"]

    @classmethod
    def can_implement(cls, config: FP8ScaledMMLinearLayerConfig) -> tuple[bool, str | None]:
        weights, inputs = config.weight_quant_key.scale, config.activation_quant_key.scale
        shapes = tuple(weights.group_shape), tuple(inputs.group_shape)
        if shapes != ((BLOCK, BLOCK), (1, BLOCK)) or inputs.static:
            return verdict(f"gemlite needs FP8 blocks of {BLOCK} by {BLOCK}, not {shapes[0]}")
        entry = ledger.being_built()
        if entry and any(width % BLOCK for width in entry.widths[:-1]):
            return verdict(f"gemlite cannot fuse FP8 blocks of matrices {entry.widths} high")
        return verdict(_fp8_obstacle(cls.format, config))

    def convert(self, layer: Any) -> None:
        scales = getattr(layer, "weight_scale_inv", None)
        scales = (layer.weight_scale if scales is None else scales).data
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        blocks = [-(-side // BLOCK) for side in layer.weight.shape]
        replace_parameter(layer, _SCALES, scales.float().reshape(blocks).T.clone())

    def operands(self, layer: Any) -> Operands:
        return Operands(layer.weight.t(), getattr(layer, _SCALES))


def _fp8_obstacle(format: Format, config: FP8ScaledMMLinearLayerConfig) -> str | None:
    if config.weight_quant_key.dtype != torch.float8_e4m3fn:
        return f"gemlite needs FP8 as E4M3, not {config.weight_quant_key.dtype}"
    if config.out_dtype != config.input_dtype:
        return f"gemlite cannot turn {config.input_dtype} into {config.out_dtype}"
    return obstacle(format, config.input_dtype)


def _spread_scales(layer: Any, outputs: int) -> None:
    """To one for each output, from that or one for the layer or for each fused matrix."""
    scales = layer.weight_scale.data.float().flatten()
    if len(scales) not in (1, outputs):
        scales = scales.repeat_interleave(torch.tensor(layer.logical_widths, device=scales.device))
    replace_parameter(layer, _SCALES, scales.expand(1, outputs).clone())
