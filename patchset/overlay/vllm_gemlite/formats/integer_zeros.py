"""Quantize for vLLM's MoE kernels, whose zero points are integers, in compressed-tensors' layout.

HQQ keeps each group's scale and moves its zero point freely. Here the zero point has only two
useful places, so the scale is searched instead. Each group is fitted alone.
"""

from typing import NamedTuple

import torch

from vllm_gemlite.formats import grids, packing, slicing

_SHRINKS = (1.0, 0.97, 0.94, 0.91)
"""The scales that are tried, as shares of the one that would clip nothing."""
_SMALLEST_SCALE = 1e-6


class PackedIntegers(NamedTuple):
    """Matrices of N outputs and K inputs. Any leading dimensions are kept."""

    words: torch.Tensor
    """int32: N by words of inputs."""
    scales: torch.Tensor
    """N by groups."""
    zeros: torch.Tensor | None
    """int32: words of outputs by groups. None if symmetric."""


def quantize(
    weight: torch.Tensor,
    bits: int,
    group: int,
    at_once: int = 0,
    importance: torch.Tensor | None = None,
) -> PackedIntegers:
    """Quantize to 4 bits with zero points, or to 8 symmetric ones. `at_once` changes no result."""
    *leading, n, k = weight.shape
    flat = weight.flatten(0, -2)
    shares = None if importance is None else grids.by_group(importance, flat, group)
    words = flat.new_empty(len(flat), k * bits // 32, dtype=torch.int32)
    scales = flat.new_empty(len(flat), k // group)
    zeros = flat.new_empty(len(flat), k // group, dtype=torch.uint8)
    for rows in slicing.spans(len(flat), k, at_once or slicing.weights_per_slice(flat.numel())):
        groups = flat[rows].float().unflatten(1, (-1, group))
        if bits == 4:
            scale, zero = _fit(groups, shares, flat.dtype)
        else:
            scale, zero = _symmetric(groups, flat.dtype)
        codes = (groups / scale).round_().add_(zero).clamp_(0, 2**bits - 1)
        words[rows] = packing.pack(codes.flatten(1), bits)
        scales[rows], zeros[rows] = scale[..., 0], zero[..., 0]
    packed_zeros = pack_zeros(zeros.view(*leading, n, -1)) if bits == 4 else None
    return PackedIntegers(words.view(*leading, n, -1), scales.view(*leading, n, -1), packed_zeros)


def pack_zeros(zeros: torch.Tensor) -> torch.Tensor:
    """Pack 4-bit zero points, outputs by groups, along the outputs."""
    return packing.pack(zeros.mT, 4).mT.contiguous()


def unpack_zeros(words: torch.Tensor) -> torch.Tensor:
    return packing.unpack(words.mT, 4).mT


def _symmetric(groups: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    scale = _as_stored(groups.abs().amax(2, keepdim=True) / 127, dtype)
    return scale, torch.full_like(scale, 128)


def _fit(
    groups: torch.Tensor, importance: torch.Tensor | None, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and zero point, among those tried, with the least squared error in each group."""

    def total(values: torch.Tensor) -> torch.Tensor:
        if importance is not None:
            values.mul_(importance)
        return values.sum(2, keepdim=True)

    low, high = groups.aminmax(dim=2, keepdim=True)
    low, high = low.clamp(max=0), high.clamp(min=0)
    spanning = ((high - low) / 15).clamp(min=_SMALLEST_SCALE)
    ideal_zero = -low / spanning
    best_scale, best_zero = spanning, ideal_zero
    least_error = torch.full_like(spanning, torch.inf)
    for zero in ideal_zero.floor(), ideal_zero.ceil().clamp(max=15):
        for shrink in _SHRINKS:
            levels = _levels(groups, spanning * shrink, zero)
            # The scale that suits these levels best, by least squares.
            weight = total(levels.square()).clamp(min=_SMALLEST_SCALE)
            scale = _as_stored(total(levels.mul_(groups)) / weight, dtype)
            residual = _levels(groups, scale, zero).mul_(scale).sub_(groups)
            error = total(residual.square_())
            better = error < least_error
            best_scale, best_zero = scale.where(better, best_scale), zero.where(better, best_zero)
            least_error = error.where(better, least_error)
    return best_scale, best_zero


def _levels(groups: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
    """Each weight's code less the zero point."""
    return (groups / scale).round_().clamp_(-zero, 15 - zero)


def _as_stored(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return scale.clamp(min=_SMALLEST_SCALE).to(dtype).float()
