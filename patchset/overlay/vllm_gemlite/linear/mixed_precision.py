"""Packed integer weights with 16-bit activations, from compressed-tensors and others."""

import torch
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import (
    MPLinearKernel,
    MPLinearLayerConfig,
)
from vllm.model_executor.parameter import BasevLLMParameter, permute_param_layout_

from vllm_gemlite.kernels import packing
from vllm_gemlite.kernels.formats import FORMATS, MIN_CAPABILITY, Operands
from vllm_gemlite.linear.multiplier import Multiplier, obstacle, verdict


class GemLiteLinearKernel(Multiplier, MPLinearKernel):
    def __init__(
        self,
        c: MPLinearLayerConfig,
        w_q_param_name: str,
        w_s_param_name: str,
        w_zp_param_name: str | None = None,
    ) -> None:
        super().__init__(c, w_q_param_name, w_s_param_name, w_zp_param_name)
        self.format = FORMATS[f"uint{c.weight_type.size_bits}.a16"]
        self.claim()

    @classmethod
    def get_min_capability(cls) -> int:
        return MIN_CAPABILITY

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        supported, reason = super().is_supported(compute_capability)
        if not supported:
            verdict(f"gemlite needs compute capability {MIN_CAPABILITY / 10}")
        return supported, reason

    @classmethod
    def can_implement(cls, config: MPLinearLayerConfig) -> tuple[bool, str | None]:
        kind = config.weight_type
        format = FORMATS.get(f"uint{kind.size_bits}.a16")
        if not format or not kind.is_integer() or kind.is_signed():
            return verdict(f"gemlite needs unsigned integers of 1, 2, 4 or 8 bits, not {kind}")
        if config.zero_points == kind.has_bias():
            points = "with" if config.zero_points else "without"
            return verdict(f"gemlite cannot tell the zero of {kind} {points} zero points")
        if config.out_type not in (None, config.act_type):
            return verdict(f"gemlite cannot turn {config.act_type} into {config.out_type}")
        shape = config.partition_weight_shape
        return verdict(obstacle(format, config.act_type, shape, config.group_size))

    def unused_parameters(self) -> tuple[str, ...]:
        return ("weight_shape", *([] if self.config.zero_points else [self.w_zp_name or ""]))

    def convert(self, layer: torch.nn.Module) -> None:
        self._transform_param(layer, self.w_q_name, _inputs_by_outputs)
        self._transform_param(layer, self.w_s_name, _inputs_by_outputs)
        if self.config.zero_points:
            self._transform_param(layer, self.w_zp_name, self._unpack_zero_points)
        else:
            self._retire_unused_zp(layer)
            add_zero_point(layer, self.config.weight_type.bias, getattr(layer, self.w_q_name))

    def operands(self, layer: torch.nn.Module) -> Operands:
        weight, scales, zeros = self._get_weight_params(layer)
        return Operands(weight, scales, getattr(layer, ZERO_POINT) if zeros is None else zeros)

    def _unpack_zero_points(self, param: BasevLLMParameter) -> BasevLLMParameter:
        """From words of several outputs to one value for each group and output, like the scales."""
        values = packing.unpack(_inputs_by_outputs(param).data, self.format.bits)
        outputs = self.config.partition_weight_shape[1]
        param.data = values[:, :outputs].to(self.config.act_type).contiguous()
        return param


ZERO_POINT = "gemlite_zero_point"


def add_zero_point(layer: torch.nn.Module, value: int, beside: torch.Tensor) -> None:
    """A buffer follows the layer between devices. On a reload it stays where graphs expect it."""
    zero = getattr(layer, ZERO_POINT, None)
    if zero is None or zero.is_meta:
        zero = torch.empty((), dtype=torch.int32, device=beside.device)
        layer.register_buffer(ZERO_POINT, zero, persistent=False)
    zero.fill_(value)


def _inputs_by_outputs(param: BasevLLMParameter) -> BasevLLMParameter:
    """gemlite's layout is GPTQ's."""
    permute_param_layout_(param, input_dim=0, output_dim=1)
    param.data = param.data.contiguous()
    return param
