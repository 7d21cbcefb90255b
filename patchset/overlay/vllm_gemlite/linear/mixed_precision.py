"""Packed integer weights with 16-bit activations, from compressed-tensors and others."""

import torch
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import (
    MPLinearKernel,
    MPLinearLayerConfig,
    _shallow_copy,
)
from vllm.model_executor.parameter import BasevLLMParameter, permute_param_layout_

from vllm_gemlite.formats import packing
from vllm_gemlite.formats.catalog import FORMATS, MIN_CAPABILITY, Operands
from vllm_gemlite.linear.base import answer, tensor, unsupported_reason
from vllm_gemlite.linear.repacking import RepackingBase, one_zero_point


class GemLiteLinearKernel(RepackingBase, MPLinearKernel):
    def __init__(
        self,
        c: MPLinearLayerConfig,
        w_q_param_name: str,
        w_s_param_name: str,
        w_zp_param_name: str | None = None,
    ) -> None:
        super().__init__(c, w_q_param_name, w_s_param_name, w_zp_param_name)
        self.format = FORMATS[f"uint{c.weight_type.size_bits}.a16"]
        self.parameter_names = w_q_param_name, w_s_param_name, w_zp_param_name or ""
        self.zeros_kind = "integer" if c.zero_points else "symmetric"

    @classmethod
    def get_min_capability(cls) -> int:
        return MIN_CAPABILITY

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        """Always true. `can_implement` checks the GPU, and its reasons reach the record."""
        return True, None

    @classmethod
    def can_implement(cls, config: MPLinearLayerConfig) -> tuple[bool, str | None]:
        return answer(cls.refusal(config))

    @classmethod
    def refusal(cls, config: MPLinearLayerConfig) -> str | None:
        """Why this kernel does not take such a layer, or None."""
        kind = config.weight_type
        format = FORMATS.get(f"uint{kind.size_bits}.a16")
        if not format or not kind.is_integer() or kind.is_signed():
            return f"gemlite needs unsigned integers of 1, 2, 4 or 8 bits, not {kind}"
        if config.zero_points == kind.has_bias():
            points = "with" if config.zero_points else "without"
            return f"gemlite cannot tell the zero of {kind} {points} zero points"
        if config.out_type not in (None, config.act_type):
            return f"gemlite cannot turn {config.act_type} into {config.out_type}"
        k_and_n = config.partition_weight_shape
        return unsupported_reason(format, config.act_type, k_and_n, config.group_size)

    def unused_parameters(self) -> tuple[str, ...]:
        if self.config.zero_points:
            return ("weight_shape",)
        return "weight_shape", self.parameter_names[2]

    def read(self, layer: torch.nn.Module) -> Operands:
        weight, scales = (_inputs_by_outputs(layer, name) for name in self.parameter_names[:2])
        if not self.config.zero_points:
            self._retire_unused_zp(layer)
            return Operands(weight, scales, one_zero_point(self.config.weight_type.bias, weight))
        # From words of several outputs to one value for each group and output, like the scales.
        words = _inputs_by_outputs(layer, self.parameter_names[2])
        zeros = packing.unpack(words, self.format.bits)[:, : scales.shape[1]]
        return Operands(weight, scales, zeros.to(self.config.act_type).contiguous())


def _inputs_by_outputs(layer: torch.nn.Module, name: str) -> torch.Tensor:
    """A parameter in gemlite's layout, which is GPTQ's. The layer's own keeps its tags."""
    param = _shallow_copy(tensor(layer, name))
    assert isinstance(param, BasevLLMParameter)
    permute_param_layout_(param, input_dim=0, output_dim=1)
    return param.data.contiguous()
