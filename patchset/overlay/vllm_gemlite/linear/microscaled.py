"""MXFP4 and NVFP4 weights, with activations in the same format or in 16 bits."""

from typing import Any

from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic
from vllm.model_executor.utils import replace_parameter

from vllm_gemlite.engine import ledger
from vllm_gemlite.kernels.formats import FORMATS, Operands
from vllm_gemlite.kernels.quantizers import columns_adjacent
from vllm_gemlite.linear.multiplier import FormatKernel, obstacle, verdict


class _Kernel(FormatKernel):
    def convert(self, layer: Any) -> None:
        replace_parameter(layer, "weight_scale", columns_adjacent(layer.weight_scale.data))

    def operands(self, layer: Any) -> Operands:
        return Operands(layer.weight.t(), layer.weight_scale)


class GemLiteMxFp4WeightOnlyLinearKernel(_Kernel, MxFp4LinearKernel):
    format = FORMATS["mxfp4.a16"]

    @classmethod
    def executed_activation_key(cls, activation_quant_key: object) -> None:
        return None


class GemLiteMxFp4LinearKernel(_Kernel, MxFp4LinearKernel):
    format = FORMATS["mxfp4.mxfp4"]

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        entry = ledger.being_built()
        if config.activation_quant_key != kMxfp4Dynamic or (entry and entry.weight_only):
            return False, "quantizes activations, which the checkpoint does not"
        return verdict(obstacle(cls.format))


class GemLiteNvFp4WeightOnlyLinearKernel(_Kernel, NvFp4LinearKernel):
    format = FORMATS["nvfp4.a16"]

    def operands(self, layer: Any) -> Operands:
        return Operands(layer.weight.t(), layer.weight_scale, None, layer.weight_global_scale)


class GemLiteNvFp4LinearKernel(_Kernel, NvFp4LinearKernel):
    format = FORMATS["nvfp4.nvfp4"]

    def operands(self, layer: Any) -> Operands:
        scales = layer.weight_global_scale, layer.input_global_scale
        return Operands(layer.weight.t(), layer.weight_scale, None, *scales)
