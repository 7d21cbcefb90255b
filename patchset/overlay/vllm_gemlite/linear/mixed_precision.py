"""4-bit integer weights with 16-bit activations: GPTQ, AWQ and compressed-tensors."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import (
    MPLinearKernel,
    MPLinearLayerConfig,
)
from vllm.model_executor.parameter import BasevLLMParameter, permute_param_layout_
from vllm.scalar_type import scalar_types

# vLLM's log settings apply to loggers under its own name only.
logger = init_logger(f"vllm.{__name__}")

_BITS = 4
_PER_WORD = 32 // _BITS
_MIN_TILE_K = 32
_SUBTRACT_THEN_SCALE = 3  # gemlite's W_group_mode for (weight - zero) * scale.


class GemLiteLinearKernel(MPLinearKernel):
    _forward: Callable[..., torch.Tensor]
    _meta_args: list[int]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @classmethod
    def can_implement(cls, config: MPLinearLayerConfig) -> tuple[bool, str | None]:
        reason = _obstacle(config)
        return reason is None, reason

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        # Importing gemlite initializes CUDA, which only a worker that uses it may do.
        gemlite: Any = importlib.import_module("vllm_gemlite._vendor.gemlite")
        logger.info_once("Using gemlite %s for 4-bit linear layers", gemlite.__version__)
        config = self.config

        # The parameters keep their names, by which LoRA and weight reloading find them.
        self._transform_param(layer, self.w_q_name, _inputs_by_outputs)
        self._transform_param(layer, self.w_s_name, _inputs_by_outputs)
        device = getattr(layer, self.w_q_name).device
        if config.zero_points:
            self._transform_param(layer, self.w_zp_name, self._unpack_zero_points)
        else:
            self._retire_unused_zp(layer)
        # Buffers follow the layer between devices. gemlite takes a second-level scale with any
        # format, though only NVFP4 reads it.
        zero = torch.tensor(config.weight_type.bias, dtype=torch.int32, device=device)
        unit = torch.ones((), dtype=torch.float32, device=device)
        layer.register_buffer("gemlite_zero_point", zero, persistent=False)
        layer.register_buffer("gemlite_meta_scale", unit, persistent=False)

        dtype = gemlite.dtypes.TORCH_TO_DTYPE[config.act_type].value
        self._forward = gemlite.forward_functional
        self._meta_args = list(
            {  # In the order of gemlite's `GemLiteLinear.get_meta_args`.
                "scaled_activations": 0,
                "W_nbits": _BITS,
                "group_size": _group_size(config),
                "unpack_mask": 2**_BITS - 1,
                "elements_per_sample": _PER_WORD,
                "input_dtype": dtype,
                "output_dtype": dtype,
                "acc_dtype": gemlite.DType.FP32.value,
                "meta_dtype": dtype,
                "channel_scale_mode": 0,
                "W_group_mode": _SUBTRACT_THEN_SCALE,
                "data_contiguous": 1,
            }.values()
        )

    def apply_weights(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        weights, scales, zero_points = self._get_weight_params(layer)
        zeros = layer.gemlite_zero_point if zero_points is None else zero_points
        tensors = [weights, scales, zeros, layer.gemlite_meta_scale]
        return self._forward(x, bias, tensors, self._meta_args)

    def _unpack_zero_points(self, param: BasevLLMParameter) -> BasevLLMParameter:
        """From words of eight outputs to one value for each group and output, like the scales."""
        packed = _inputs_by_outputs(param).data
        shifts = torch.arange(0, 32, _BITS, dtype=torch.int32, device=packed.device)
        values = (packed.unsqueeze(-1) >> shifts & 2**_BITS - 1).flatten(1)
        outputs = self.config.partition_weight_shape[1]
        param.data = values[:, :outputs].to(self.config.act_type).contiguous()
        return param


def _inputs_by_outputs(param: BasevLLMParameter) -> BasevLLMParameter:
    """gemlite's layout is GPTQ's. vLLM has converted AWQ's packing to it by now."""
    permute_param_layout_(param, input_dim=0, output_dim=1)
    param.data = param.data.contiguous()
    return param


def _group_size(config: MPLinearLayerConfig) -> int:
    inputs = config.partition_weight_shape[0]
    return inputs if config.group_size == -1 else config.group_size


def _obstacle(config: MPLinearLayerConfig) -> str | None:
    inputs, group = config.partition_weight_shape[0], _group_size(config)
    if config.act_type not in (torch.float16, torch.bfloat16):
        return f"gemlite needs float16 or bfloat16 activations, not {config.act_type}"
    if config.out_type not in (None, config.act_type):
        return f"gemlite cannot turn {config.act_type} inputs into {config.out_type} outputs"
    if config.weight_type != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
        points = "with" if config.zero_points else "without"
        return (
            "gemlite needs 4-bit integer weights, symmetric or with zero points, "
            f"not {config.weight_type} {points} zero points"
        )
    if inputs % _MIN_TILE_K:
        return f"gemlite needs a multiple of {_MIN_TILE_K} input features, not {inputs}"
    # A tile is a power of two long and has one scale, so it must not straddle two groups.
    if group != inputs and (group < _MIN_TILE_K or group & (group - 1) or inputs % group):
        return (
            f"gemlite needs a group size that is a power of two, at least {_MIN_TILE_K}, "
            f"and divides the {inputs} input features, not {group}"
        )
    return None
