"""Quantize activations with gemlite's kernels, each with a fixed tile.

No scale is taken over several rows. They belong to different requests, and those that pad a CUDA
graph's batch hold anything.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from vllm_gemlite.formats.catalog import FP4_MAX, FP8, FP8_MAX
from vllm_gemlite.gemm.gemlite import api

if TYPE_CHECKING:
    from triton import Config
    from triton.runtime import Autotuner

_Tensors = tuple[torch.Tensor, ...]

# For each of gemlite's functions: its kernel, and that kernel's tile and warps.
_QUANTIZERS = {
    "per_token": ("per_token_triton_v3_kernel", {"BLOCK_SIZE_M": 1}, 8),
    "per_block": ("per_block_triton_v2_kernel", {"BLOCK_SIZE_M": 4, "BLOCK_SIZE_K": 512}, 4),
    "mxfp8": ("mxfp8_triton_kernel_v4", {"BLOCK_SIZE_M": 4, "BLOCK_SIZE_K": 256}, 4),
    "mxfp4": ("mxfp4_triton_kernel_v5", {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_K": 128}, 4),
    "nvfp4": ("nvfp4_triton_kernel_v5", {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_K": 128}, 4),
}


class Quantized(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor | None = None
    tensor_scale: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None
    """What each row of the product must be multiplied by, since the kernel cannot do it."""


def quantize(x: torch.Tensor, kind: str, scale: torch.Tensor | None) -> Quantized:
    """Quantize a contiguous matrix. `scale` is the calibrated one, if there is any."""
    if kind == "a16":
        return Quantized(x)
    if kind in ("int8", "fp8"):
        return Quantized(*_run("per_token", x, torch.int8 if kind == "int8" else FP8))
    if kind == "fp8_block":
        return Quantized(*_run("per_block", x, FP8))
    if kind == "fp8_static":
        assert scale is not None
        values = (x.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
        return Quantized(values, scale.reshape(1, 1).repeat(len(x), 1))
    if kind == "nvfp4":
        return _nvfp4(x, scale)
    return Quantized(*_run(kind, x))


def _nvfp4(x: torch.Tensor, scale: torch.Tensor | None) -> Quantized:
    """The kernels take one scale for the tensor. If none is calibrated, rows are normalized."""
    row_scales = None
    if scale is None:
        row_scales = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True)
        x = x / row_scales.clamp_(min=torch.finfo(x.dtype).tiny)
        scale = x.new_full((), 1 / (FP8_MAX * FP4_MAX), dtype=torch.float32)
    values, scales, _ = _run("nvfp4", x, 1 / scale)
    return Quantized(values, scales, scale, row_scales)


def _run(name: str, *args: torch.Tensor | torch.dtype) -> _Tensors:
    function, tuner, config = _quantizer(name)
    with api.fixed_config(tuner, config):
        return function(*args)


@functools.cache
def _quantizer(name: str) -> tuple[Callable[..., _Tensors], Autotuner, Config]:
    import triton

    module = api.load().quant_utils
    kernel, sizes, warps = _QUANTIZERS[name]
    function, tuner = (getattr(module, f"scale_activations_{each}") for each in (name, kernel))
    return function, tuner, triton.Config(sizes, num_warps=warps, num_stages=1)
