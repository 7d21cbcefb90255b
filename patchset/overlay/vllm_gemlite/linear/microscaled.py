"""MXFP4, MXFP8 and NVFP4 weights, with activations in the same format or in 16 bits."""

from typing import TypeVar

import torch
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel, MxFp4LinearLayerConfig
from vllm.model_executor.kernels.linear.mxfp8.Mxfp8LinearKernel import (
    Mxfp8LinearKernel,
    Mxfp8LinearLayerConfig,
)
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel, NvFp4LinearLayerConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kMxfp4Dynamic,
    kMxfp8Dynamic,
)
from vllm.model_executor.utils import replace_parameter

from vllm_gemlite.formats.catalog import FORMATS, Operands
from vllm_gemlite.formats.quantizers import columns_adjacent
from vllm_gemlite.linear.base import FormatKernel, tensor

_Config = TypeVar("_Config")


class _Kernel(FormatKernel[_Config]):
    def convert(self, layer: torch.nn.Module) -> None:
        scales = tensor(layer, "weight_scale").data
        replace_parameter(layer, "weight_scale", columns_adjacent(scales))

    def operands(self, layer: torch.nn.Module) -> Operands:
        return Operands(tensor(layer, "weight").t(), tensor(layer, "weight_scale"))


class GemLiteMxFp4WeightOnlyLinearKernel(_Kernel[MxFp4LinearLayerConfig], MxFp4LinearKernel):
    format = FORMATS["mxfp4.a16"]

    @classmethod
    def executed_activation_key(cls, activation_quant_key: QuantKey | None) -> None:
        return None


class GemLiteMxFp4LinearKernel(_Kernel[MxFp4LinearLayerConfig], MxFp4LinearKernel):
    format = FORMATS["mxfp4.mxfp4"]

    @classmethod
    def is_for(cls, config: MxFp4LinearLayerConfig) -> bool:
        return config.activation_quant_key == kMxfp4Dynamic


class GemLiteMxFp8LinearKernel(_Kernel[Mxfp8LinearLayerConfig], Mxfp8LinearKernel):
    format = FORMATS["mxfp8.mxfp8"]

    @classmethod
    def _supports_quant_scheme(cls, weight_key: object, activation_key: object) -> bool:
        """Always true, so that `refusal` is asked."""
        return True

    @classmethod
    def refusal(cls, config: Mxfp8LinearLayerConfig) -> str | None:
        if config.activation_quant_key != kMxfp8Dynamic:
            return "gemlite takes MXFP8 weights only with MXFP8 activations"
        if config.bmm_batch_size is not None:
            return "gemlite has no batched product"
        return super().refusal(config)


class GemLiteNvFp4WeightOnlyLinearKernel(_Kernel[NvFp4LinearLayerConfig], NvFp4LinearKernel):
    format = FORMATS["nvfp4.a16"]

    def operands(self, layer: torch.nn.Module) -> Operands:
        weight, scales, *_ = super().operands(layer)
        return Operands(weight, scales, None, tensor(layer, "weight_global_scale"))


class GemLiteNvFp4LinearKernel(_Kernel[NvFp4LinearLayerConfig], NvFp4LinearKernel):
    format = FORMATS["nvfp4.nvfp4"]

    def operands(self, layer: torch.nn.Module) -> Operands:
        weight, scales, *_ = super().operands(layer)
        factors = tensor(layer, "weight_global_scale"), tensor(layer, "input_global_scale")
        return Operands(weight, scales, None, *factors)
