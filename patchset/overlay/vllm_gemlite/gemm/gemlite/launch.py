"""Run one of gemlite's kernels with a given config."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from vllm_gemlite.formats.catalog import Format, Operands
from vllm_gemlite.gemm.gemlite import activations, api
from vllm_gemlite.gemm.gemlite.configs import (
    GEMM,
    GEMM_SPLITK,
    GEMV_REVSPLITK,
    GEMV_SPLITK,
    LaunchConfig,
)
from vllm_gemlite.gemm.gemlite.problem import Problem

if TYPE_CHECKING:
    from triton import Config
    from triton.runtime import Autotuner

_SUBTRACT_THEN_SCALE = 3  # gemlite's W_group_mode for (weight - zero) * scale.
_MOST_BFLOAT16_SUMS = 8
"""Programs add their parts in the output's type. In bfloat16, hundreds of them lose several %."""


def multiply(
    x: torch.Tensor, operands: Operands, problem: Problem, config: LaunchConfig
) -> torch.Tensor:
    """The product of a contiguous matrix of at least one row with the layer."""
    quantized = activations.quantize(x, problem.format.activations, operands.input_scale)
    factor = operands.weight_scale
    if factor is not None and quantized.tensor_scale is not None:
        factor = factor * quantized.tensor_scale
    # gemlite wants a tensor of zero points even where it reads none.
    zeros = operands.weight if operands.zeros is None else operands.zeros
    forward, tuner, chosen, arguments = _call(problem, config)
    tensors = quantized.values, operands.weight, operands.scales, zeros, quantized.scales
    with api.fixed_config(tuner, chosen):
        output = forward(*tensors, **arguments, meta_scale=factor)
    if quantized.row_scales is not None:
        output.mul_(quantized.row_scales)
    return output.to(x.dtype)


def autotuner(kernel: str, format: Format) -> Autotuner:
    """Triton's autotuner around one of gemlite's kernels."""
    variants = api.load().core.GEMLITE_TRITON_MAPPING[kernel].kernel
    return variants[1 if format.microscaled_group else 0]


def type_id(problem: Problem) -> int:
    """The last part of a key in gemlite's tables, which both 16-bit types share."""
    return _input_type(problem.format, torch.float16) * 100 + problem.format.bits


def settings(problem: Problem, output: torch.dtype) -> dict[str, int]:
    """What gemlite's `forward` functions take besides tensors."""
    format, types = problem.format, api.load().dtypes.TORCH_TO_DTYPE
    return {
        "W_nbits": format.bits,
        "group_size": problem.group,
        "unpack_mask": 2**format.bits - 1,
        "elements_per_sample": format.per_word,
        "input_dtype": _input_type(format, problem.dtype),
        "output_dtype": types[output].value,
        "acc_dtype": types[torch.int32 if format.activations == "int8" else torch.float32].value,
        "meta_dtype": types[problem.dtype if format.packed_integers else torch.float32].value,
        "channel_scale_mode": int(format.scaling),
        "W_group_mode": _SUBTRACT_THEN_SCALE if format.packed_integers else 0,
        "data_contiguous": True,
        "type_id": type_id(problem),
    }


@functools.cache
def _call(
    problem: Problem, config: LaunchConfig
) -> tuple[Callable[..., torch.Tensor], Autotuner, Config, dict[str, int]]:
    wide = problem.dtype == torch.bfloat16 and config.partial_sums(problem) > _MOST_BFLOAT16_SUMS
    return (
        api.load().core.GEMLITE_TRITON_MAPPING[config.kernel].forward,
        autotuner(config.kernel, problem.format),
        triton_config(problem, config),
        settings(problem, torch.float32 if wide else problem.dtype),
    )


def _input_type(format: Format, dtype: torch.dtype) -> int:
    half = "FP16" if dtype == torch.float16 else "BF16"
    if format.weights == "nvfp4":
        name = "NVFP4"
    else:
        kind = format.activations.partition("_")[0].removeprefix("mx")
        name = half if kind == "a16" else kind.upper()
        if format.microscaled_group:
            name = f"MX{name}"
    return int(api.load().DType[name].value)


def triton_config(problem: Problem, config: LaunchConfig) -> Config:
    """The config as gemlite's kernel takes it."""
    import triton

    step = config.k * (2 if config.kernel == GEMV_REVSPLITK else config.split)
    gemm = {"GROUP_SIZE_M": 8, "NUM_STAGES": config.stages}
    # The GEMM kernels work out for themselves whether tiles divide the shape.
    gemv = {
        "dot_prod_mode": 0,
        "EVEN_N": problem.n % config.n == 0,
        "EVEN_K": problem.k % step == 0,
    }
    own = {
        GEMM: gemm,
        GEMM_SPLITK: gemm | {"SPLIT_K": config.split},
        GEMV_SPLITK: gemv | {"GROUP_SIZE_M": 8, "SPLIT_K": 1, "EVEN_M": True},
        GEMV_REVSPLITK: gemv,
    }[config.kernel]
    sizes = {"BLOCK_SIZE_M": config.m, "BLOCK_SIZE_N": config.n, "BLOCK_SIZE_K": config.k}
    return triton.Config(
        sizes | own | {"A_load_order": config.order},
        num_warps=config.warps,
        num_stages=config.stages,
        pre_hook=(lambda args: args["c_ptr"].zero_()) if config.split > 1 else None,
    )
