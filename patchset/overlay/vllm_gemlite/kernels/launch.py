"""Run one of gemlite's kernels with a given tile."""

import functools
from typing import Any

import torch

from vllm_gemlite.kernels import activations, library
from vllm_gemlite.kernels.formats import Format, Operands, Problem
from vllm_gemlite.kernels.pinning import pinned
from vllm_gemlite.kernels.tiles import GEMM, GEMM_SPLITK, GEMV_REVSPLITK, GEMV_SPLITK, Tile

_SUBTRACT_THEN_SCALE = 3  # gemlite's W_group_mode for (weight - zero) * scale.
_MOST_BFLOAT16_SUMS = 8
"""Programs add their parts in the output's type. In bfloat16, hundreds of them lose several %."""


def multiply(x: torch.Tensor, operands: Operands, problem: Problem, tile: Tile) -> torch.Tensor:
    """`x` is a contiguous matrix with at least one row."""
    quantized = activations.quantize(x, problem.format.activations, operands.input_scale)
    factor = operands.weight_scale
    if factor is not None and quantized.tensor_scale is not None:
        factor = factor * quantized.tensor_scale
    # gemlite wants a tensor of zero points even where it reads none.
    zeros = operands.weight if operands.zeros is None else operands.zeros
    forward, autotuner, chosen, arguments = _call(problem, tile)
    tensors = quantized.values, operands.weight, operands.scales, zeros, quantized.scales
    with pinned(autotuner, chosen):
        output: torch.Tensor = forward(*tensors, **arguments, meta_scale=factor)
    return output.to(x.dtype)


def tuner(kernel: str, format: Format) -> Any:
    variants = library.gemlite().core.GEMLITE_TRITON_MAPPING[kernel].kernel
    return variants[1 if format.microscaled_group else 0]


def type_id(problem: Problem) -> int:
    """The last part of a key in gemlite's tables, which both 16-bit types share."""
    return _input_type(problem.format, torch.float16) * 100 + problem.format.bits


def settings(problem: Problem, output: torch.dtype) -> dict[str, Any]:
    """What gemlite's `forward` functions take besides tensors."""
    format, types = problem.format, library.gemlite().dtypes.TORCH_TO_DTYPE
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
def _call(problem: Problem, tile: Tile) -> tuple[Any, Any, Any, dict[str, Any]]:
    wide = problem.dtype == torch.bfloat16 and tile.partial_sums(problem) > _MOST_BFLOAT16_SUMS
    return (
        library.gemlite().core.GEMLITE_TRITON_MAPPING[tile.kernel].forward,
        tuner(tile.kernel, problem.format),
        config(problem, tile),
        settings(problem, torch.float32 if wide else problem.dtype),
    )


def _input_type(format: Format, dtype: torch.dtype) -> int:
    half = "FP16" if dtype == torch.float16 else "BF16"
    if format.weights == "nvfp4":
        name = "NVFP4"
    else:
        kind = format.activations.partition("_")[0].removeprefix("mx")
        name = "MX" * bool(format.microscaled_group) + (half if kind == "a16" else kind.upper())
    return int(library.gemlite().DType[name].value)


def config(problem: Problem, tile: Tile) -> Any:
    import triton

    step = tile.k * (2 if tile.kernel == GEMV_REVSPLITK else tile.split)
    gemm = {"GROUP_SIZE_M": 8, "NUM_STAGES": tile.stages}
    # The GEMM kernels work out for themselves whether tiles divide the shape.
    gemv = {
        "dot_prod_mode": 0,
        "EVEN_N": problem.outputs % tile.n == 0,
        "EVEN_K": problem.inputs % step == 0,
    }
    own = {
        GEMM: gemm,
        GEMM_SPLITK: gemm | {"SPLIT_K": tile.split},
        GEMV_SPLITK: gemv | {"GROUP_SIZE_M": 8, "SPLIT_K": 1, "EVEN_M": True},
        GEMV_REVSPLITK: gemv,
    }[tile.kernel]
    sizes = {"BLOCK_SIZE_M": tile.m, "BLOCK_SIZE_N": tile.n, "BLOCK_SIZE_K": tile.k}
    return triton.Config(
        sizes | own | {"A_load_order": tile.order},
        num_warps=tile.warps,
        num_stages=tile.stages,
        pre_hook=(lambda args: args["c_ptr"].zero_()) if tile.split > 1 else None,
    )
