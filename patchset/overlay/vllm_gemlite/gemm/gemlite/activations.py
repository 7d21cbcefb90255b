"""Quantize activations with gemlite's kernels, each with a fixed tile."""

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
        if scale is None:
            # Rows that pad a CUDA graph's batch hold anything, and must not spoil the others.
            largest = x.abs().nan_to_num_(0, 0).amax().float()
            scale = largest.clamp_(min=1e-6) / (FP8_MAX * FP4_MAX)
        values, scales, _ = _run(kind, x, 1 / scale)
        return Quantized(values, scales, scale)
    return Quantized(*_run(kind, x))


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
