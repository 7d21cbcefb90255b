"""The numbers that a checkpoint's tensors stand for: the inverse of `layouts`."""

import torch

from vllm_gemlite.formats import layouts, packing
from vllm_gemlite.formats.catalog import BLOCK, Format

_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def dequantize(tensors: layouts.Tensors, format: Format) -> torch.Tensor:
    """One module's matrix, outputs by inputs, in float32."""
    if "W_q" in tensors:
        shifts = reversed(range(0, 8, format.bits))
        codes = torch.cat([tensors["W_q"] >> shift & 2**format.bits - 1 for shift in shifts])
        values = (codes - tensors["zero"].float()) * tensors["scale"].float()
        return values.view(*tensors["shape"].tolist())
    values, scales = _levels(tensors, format), tensors["weight_scale"].float()
    if format.weights in ("mxfp4", "mxfp8"):
        scales = (scales - 127).exp2()
    elif format.weights == "nvfp4":
        scales = scales / tensors["weight_global_scale"]
    n, k = values.shape
    if format.weights == "fp8_block":
        return values * scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
    return values * scales.repeat_interleave(k // scales.shape[1], 1)


def _levels(tensors: layouts.Tensors, format: Format) -> torch.Tensor:
    if "weight_packed" not in tensors:
        return tensors["weight"].float()
    codes = packing.unpack(tensors["weight_packed"], format.bits)
    if format.microscaled_group:
        sizes = torch.tensor(_FP4, device=codes.device)
        return torch.cat([sizes, -sizes])[codes.int()]
    return codes.float() - (1 << format.bits - 1)
