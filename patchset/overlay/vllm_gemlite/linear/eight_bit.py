"""INT8 and FP8 weights. They stay as vLLM's methods leave them; only the scales are redone."""

from typing import TypeVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear.base import MMLinearKernel, MMLinearLayerConfig, Params
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearLayerConfig
from vllm.model_executor.kernels.linear.int8.base import Int8LinearLayerConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey
from vllm.model_executor.utils import replace_parameter

from vllm_gemlite.formats.catalog import BLOCK, FORMATS, Format, Operands
from vllm_gemlite.layers import decisions, shape
from vllm_gemlite.linear.base import FormatKernel, reads_sharded_state, tensor, unsupported_reason

_SCALES = "gemlite_scales"
_Config = TypeVar("_Config", bound=MMLinearLayerConfig)


class _Kernel(FormatKernel[_Config], MMLinearKernel[_Config, Params]):
    def _get_layer_params(self, layer: torch.nn.Module, **_: object) -> Params:
        return Params.from_layer(layer)


class GemLiteInt8LinearKernel(_Kernel[Int8LinearLayerConfig]):
    format = FORMATS["int8.int8"]

    @classmethod
    def refusal(cls, config: Int8LinearLayerConfig) -> str | None:
        if config.is_static_input_scheme or not config.input_symmetric:
            return "gemlite's INT8 activations are dynamic and symmetric"
        return super().refusal(config)

    def convert(self, layer: torch.nn.Module) -> None:
        _spread_scales(layer, len(tensor(layer, "weight")))

    def operands(self, layer: torch.nn.Module) -> Operands:
        return Operands(tensor(layer, "weight").t(), tensor(layer, _SCALES))


class GemLiteFp8LinearKernel(_Kernel[Fp8LinearLayerConfig]):
    @classmethod
    def _format(cls, config: Fp8LinearLayerConfig) -> Format:
        return FORMATS["fp8.fp8_static" if config.activation_quant_key.scale.static else "fp8.fp8"]

    @classmethod
    def refusal(cls, config: Fp8LinearLayerConfig) -> str | None:
        if min(config.weight_quant_key.scale.group_shape) > 1:
            return "gemlite takes FP8 blocks only with FP8 activations"
        return _fp8_unsupported_reason(cls._format(config), config)

    def convert(self, layer: torch.nn.Module) -> None:
        _spread_scales(layer, tensor(layer, "weight").shape[1])

    def operands(self, layer: torch.nn.Module) -> Operands:
        is_static = self.format.activations == "fp8_static"
        input_scale = tensor(layer, "input_scale") if is_static else None
        return Operands(tensor(layer, "weight"), tensor(layer, _SCALES), input_scale=input_scale)


class GemLiteFp8WeightOnlyLinearKernel(GemLiteFp8LinearKernel):
    @classmethod
    def _format(cls, config: Fp8LinearLayerConfig) -> Format:
        return FORMATS["fp8.a16"]

    @classmethod
    def executed_activation_key(cls, activation_quant_key: QuantKey | None) -> None:
        return None

    def unused_parameters(self) -> tuple[str, ...]:
        return ("input_scale",)


class GemLiteFp8As16BitLinearKernel(GemLiteFp8WeightOnlyLinearKernel):
    """With only A16W8_FP8 enabled, gemlite's plugin leaves dynamic FP8 activations in 16 bits."""

    @classmethod
    def is_for(cls, config: Fp8LinearLayerConfig) -> bool:
        engine = get_current_vllm_config_or_none()
        listed = engine is not None and engine.kernel_config.gemlite_formats is not None
        return listed and not config.activation_quant_key.scale.static


class GemLiteFp8BlockLinearKernel(_Kernel[Fp8LinearLayerConfig]):
    format = FORMATS["fp8_block.fp8_block"]

    @classmethod
    def refusal(cls, config: Fp8LinearLayerConfig) -> str | None:
        weights, inputs = config.weight_quant_key.scale, config.activation_quant_key.scale
        shapes = tuple(weights.group_shape), tuple(inputs.group_shape)
        if shapes != ((BLOCK, BLOCK), (1, BLOCK)) or inputs.static:
            return f"gemlite needs FP8 blocks of {BLOCK} by {BLOCK}, not {shapes[0]}"
        if reads_sharded_state():  # Of our formats, vLLM itself reads this one back.
            return "a sharded state is arranged for vLLM's own kernels"
        return _misaligned_blocks() or _fp8_unsupported_reason(cls.format, config)

    def convert(self, layer: torch.nn.Module) -> None:
        # Checkpoints have one name or the other.
        has_inverse = "weight_scale_inv" in dict(layer.named_parameters(remove_duplicate=False))
        scales = tensor(layer, "weight_scale_inv" if has_inverse else "weight_scale").data
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        blocks = [-(-side // BLOCK) for side in tensor(layer, "weight").shape]
        replace_parameter(layer, _SCALES, scales.float().reshape(blocks).T.clone())

    def operands(self, layer: torch.nn.Module) -> Operands:
        return Operands(tensor(layer, "weight").t(), tensor(layer, _SCALES))


def _misaligned_blocks() -> str | None:
    """Why fusing would put two of the layer's matrices in one FP8 block, or None."""
    deciding = decisions.current()
    if deciding is None or not isinstance(deciding.layer, shape.Layer):
        return None
    widths = shape.widths(deciding.layer)
    if any(width % BLOCK for width in widths[:-1]):
        return f"gemlite cannot fuse FP8 blocks of matrices {widths} high"
    return None


def _fp8_unsupported_reason(format: Format, config: Fp8LinearLayerConfig) -> str | None:
    if config.weight_quant_key.dtype != torch.float8_e4m3fn:
        return f"gemlite needs FP8 as E4M3, not {config.weight_quant_key.dtype}"
    if config.out_dtype != config.input_dtype:
        return f"gemlite cannot turn {config.input_dtype} into {config.out_dtype}"
    return unsupported_reason(format, config.input_dtype)


def _spread_scales(layer: torch.nn.Module, outputs: int) -> None:
    """Make one scale for each output, from that or one for the layer or for each fused matrix."""
    scales = tensor(layer, "weight_scale").data.float().flatten()
    if len(scales) not in (1, outputs):
        assert isinstance(layer, shape.Layer)
        scales = scales.repeat_interleave(torch.tensor(shape.widths(layer), device=scales.device))
    replace_parameter(layer, _SCALES, scales.expand(1, outputs).clone())
