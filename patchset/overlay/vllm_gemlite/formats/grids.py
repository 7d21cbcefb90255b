"""For each group of weights, the 4-bit grid with the least squared error, weighted by importance.

From each of some starting grids, the weights are rounded, and the grid that suits those codes
best follows by least squares. So does its error, with no second rounding.
"""

import torch

from vllm_gemlite.formats import packing, slicing
from vllm_gemlite.formats.catalog import Operands

LOWEST, HIGHEST = -8, 7
"""The levels of a symmetric grid. Its scale may be negative, so either sign can have the 8."""

_EXTREME_LEVELS = (-9.4, -8.9, -8.5, -8.2, -7.9, -7.6, -7.3, -7.0, -6.5, 6.5, 6.9, 7.3, 7.8)
"""The levels at which a symmetric grid is tried with the group's largest weight."""
_MARGINS = [(0.0, 0.0), (0.4, 0), (0, 0.4), (0.4, 0.4), (-0.4, 0), (0, -0.4), (-0.4, -0.4)]
_MARGINS += [(0.4, -0.4), (-0.4, 0.4), (1, 0), (0, 1), (1, 1)]
"""By how many steps a grid with a zero point is tried short of the least and the most weight."""
_PRIOR = 1e-9
"""The weight of the grid that spans the group, for when the codes say nothing of the step."""
_SMALLEST_SCALE = 1e-6


def symmetric(groups: torch.Tensor, importance: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The signed scale of each group, as `dtype` stores it. A group is the last dimension."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = _not_zero(high.where(high > -low, low))
    unit = groups / extreme
    weighted = unit * importance
    best, most_explained = torch.full_like(extreme, 1 / LOWEST), torch.zeros_like(extreme)
    for level in _EXTREME_LEVELS:
        codes = (unit * level).round_().clamp_(LOWEST, HIGHEST)
        along = (codes * weighted).sum(-1, keepdim=True)
        scale = along / codes.square_().mul_(importance).sum(-1, keepdim=True)
        better = along * scale > most_explained
        best, most_explained = (
            scale.where(better, best),
            (along * scale).where(better, most_explained),
        )
    return as_stored(best * extreme, dtype)


def with_zeros(
    groups: torch.Tensor, importance: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and the fractional zero point of each group, as `dtype` stores them."""
    low = groups.amin(-1, keepdim=True).clamp_(max=0)
    span = (groups.amax(-1, keepdim=True).clamp_(min=0) - low).clamp_(min=15 * _SMALLEST_SCALE)
    share = importance / importance.sum(-1, keepdim=True)
    unit = (groups - low).div_(span)
    mean = (unit * share).sum(-1, keepdim=True)
    weighted = (unit - mean).mul_(share)
    best_step, best_middle = torch.full_like(low, 1 / 15), mean * 15
    most_explained = torch.full_like(low, -torch.inf)
    for below, above in _MARGINS:
        codes = (unit * (15 + below + above)).sub_(below).round_().clamp_(0, 15)
        along = (codes * weighted).sum(-1, keepdim=True)
        middle = (codes * share).sum(-1, keepdim=True)
        spread = codes.sub_(middle).square_().mul_(share).sum(-1, keepdim=True)
        step = ((along + _PRIOR / 15) / (spread + _PRIOR)).clamp_(1 / 30, 1 / 8)
        explained = step * (2 * along - step * spread)
        better = explained > most_explained
        best_step, best_middle = step.where(better, best_step), middle.where(better, best_middle)
        most_explained = explained.where(better, most_explained)
    # The zero point makes up for the rounding of the scale.
    scale = (best_step * span).to(dtype).float()
    return scale, (best_middle - (low + mean * span) / scale).to(dtype).float()


def quantize(weight: torch.Tensor, group: int, importance: torch.Tensor | None) -> Operands:
    """To 4 bits with fractional zero points. `importance` has a number for each input."""
    n, k = weight.shape
    words = weight.new_empty(k // 8, n, dtype=torch.int32)
    scales, zeros = weight.new_empty(k // group, n), weight.new_empty(k // group, n)
    shares = by_group(importance, weight, group)
    for rows in slicing.spans(n, k, slicing.weights_per_slice(n * k)):
        groups = weight[rows].float().unflatten(1, (-1, group))
        scale, zero = with_zeros(groups, shares, weight.dtype)
        codes = torch.addcdiv(zero, groups, scale).round_().clamp_(0, 15)
        words[:, rows] = packing.pack(codes.flatten(1), 4).T
        scales[:, rows], zeros[:, rows] = scale[..., 0].T, zero[..., 0].T
    return Operands(words, scales, zeros)


def by_group(importance: torch.Tensor | None, weight: torch.Tensor, group: int) -> torch.Tensor:
    """Groups by inputs. No input counts for nothing: other text may reach what ours did not."""
    if importance is None:
        importance = torch.ones(weight.shape[1], device=weight.device)
    importance = importance.to(weight.device, torch.float32)
    floor = 0.01 * importance.median() + 1e-8 * importance.max() + 1e-30
    floored = (importance + floor).view(-1, group)
    return floored / floored.mean(1, keepdim=True)


def as_stored(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A signed scale that can be divided by, rounded to `dtype`."""
    return _not_zero(scale).to(dtype).float()


def _not_zero(scale: torch.Tensor) -> torch.Tensor:
    return scale.where(scale.abs() > _SMALLEST_SCALE, _SMALLEST_SCALE)
