"""Round to symmetric 4 bits so that a layer's outputs, not its weights, change least.

Each input's rounding error is fed to the inputs still to be rounded, as in GPTQ (Frantar et al.,
2022). Groups go in order of importance, and a group's scale is searched when its turn comes, so no
order has to be stored. Coordinate descent then improves the scales and the codes.
"""

from typing import NamedTuple

import torch

from vllm_gemlite.formats import grids, packing, slicing
from vllm_gemlite.formats.grids import HIGHEST, LOWEST
from vllm_gemlite.formats.integer_zeros import PackedIntegers

_DESCENTS = 2
_PRIOR_TOKENS = 16
"""Every input counts as if it had also had a typical size for this many tokens."""


class Symmetric(NamedTuple):
    """A matrix of N outputs and K inputs."""

    levels: torch.Tensor
    """int8, N by K."""
    scales: torch.Tensor
    """N by groups, in the stored type."""

    def values(self) -> torch.Tensor:
        groups = self.levels.unflatten(1, (self.scales.shape[1], -1))
        return torch.flatten(groups * self.scales.float().unsqueeze(2), 1)

    def packed(self) -> PackedIntegers:
        return PackedIntegers(packing.pack(self.levels - LOWEST, 4), self.scales, None)


class Hessian:
    """The second moments of a layer's inputs, in the reverse of the order of rounding."""

    def __init__(self, inputs: torch.Tensor, group: int) -> None:
        """`inputs` is tokens by K."""
        tokens, k = inputs.shape
        self.group, self.is_well_sampled = group, tokens >= k // 2
        sizes = torch.linalg.vector_norm(inputs, dim=0).view(-1, group)
        starts = torch.arange(0, k, group, device=inputs.device).unsqueeze(1)
        self.group_order = sizes.amax(1).argsort(stable=True)
        self.order = (starts + sizes.argsort(dim=1, stable=True))[self.group_order].flatten()
        typical = sizes.mean().clamp(min=1e-15)
        self.moments = inputs.new_zeros(k, k)
        for rows in slicing.spans(tokens, k, 2**25):
            part = inputs[rows][:, self.order].div_(typical)
            self.moments.addmm_(part.T, part)
        # The fewer the tokens, the more of a correlation is chance. Each input is damped by its own
        # size, or else the huge ones of a first token would drown the rest.
        damping = 0.05 + 0.5 * k / tokens
        self.moments.diagonal().mul_(1 + damping).add_(_PRIOR_TOKENS / tokens)
        self.carry = torch.linalg.cholesky(self.moments)
        pivots = self.carry.diagonal().clone()
        self.carry /= pivots
        self.importance = pivots.square()
        """What an input's error costs once the later ones have made up for it."""


def quantize(weight: torch.Tensor, hessian: Hessian, dtype: torch.dtype) -> Symmetric:
    """`weight` is N by K, in float32. The work is done on its transpose."""
    errors = weight.T[hessian.order]
    levels, scales = _round(errors, hessian, dtype)
    for _ in range(_DESCENTS if hessian.is_well_sampled else 0):
        _descend(errors, levels, scales, hessian, dtype)
    del errors
    levels, scales = levels[hessian.order.argsort()], scales[hessian.group_order.argsort()]
    return Symmetric(levels.T.contiguous(), scales.T.to(dtype).contiguous())


def quantize_alone(weight: torch.Tensor, group: int) -> Symmetric:
    """For a layer whose inputs are not known. The scales get the type of `weight`."""
    n, k = weight.shape
    result = Symmetric(weight.new_empty(n, k, dtype=torch.int8), weight.new_empty(n, k // group))
    if weight.is_meta:
        return result
    for rows in slicing.spans(n, k, slicing.weights_per_slice(n * k)):
        groups = weight[rows].float().unflatten(1, (-1, group))
        scale = grids.symmetric(groups, groups.new_ones(group), weight.dtype)
        result.levels[rows] = (groups / scale).round_().clamp_(LOWEST, HIGHEST).flatten(1)
        result.scales[rows] = scale[..., 0]
    return result


def _round(
    errors: torch.Tensor, hessian: Hessian, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the levels and the scales. `errors` starts as the weights, and they are taken off."""
    (k, n), group = errors.shape, hessian.group
    levels, scales = errors.new_empty(k, n, dtype=torch.int8), errors.new_empty(k // group, n)
    for first in reversed(range(0, k, group)):
        rows, later = slice(first, first + group), slice(first + group, k)
        error, carry = errors[rows], hessian.carry[rows, rows]
        wanted = torch.addmm(error, hessian.carry[later, rows].T, errors[later])
        importance = hessian.importance[rows]
        scale = grids.symmetric(wanted.T.contiguous(), importance / importance.mean(), dtype)[:, 0]
        for i in reversed(range(group)):
            level = wanted[i].addmv_(error[i + 1 :].T, carry[i + 1 :, i])
            level.div_(scale).round_().clamp_(LOWEST, HIGHEST)
            error[i].addcmul_(level, scale, value=-1)
        levels[rows], scales[first // group] = wanted, scale
    return levels, scales


def _descend(
    errors: torch.Tensor,
    levels: torch.Tensor,
    scales: torch.Tensor,
    hessian: Hessian,
    dtype: torch.dtype,
) -> None:
    """Move each scale, and then each of its levels, to the best place given all the others."""
    for number, scale in enumerate(scales):
        rows = slice(number * hessian.group, (number + 1) * hessian.group)
        old, moments = levels[rows].float(), hessian.moments[rows, rows]
        slope = hessian.moments[rows] @ errors
        bend = moments @ old
        moved = scale + (old * slope).sum(0) / (old * bend).sum(0).clamp(min=1e-20)
        moved = grids.as_stored(moved, dtype)
        # Where each level would go if it moved alone. Moving one shifts that for the others.
        wanted = slope.sub_(bend * (moved - scale)).div_(moments.diagonal().unsqueeze(1) * moved)
        wanted += old
        shifts, new = moments / moments.diagonal().unsqueeze(1), torch.empty_like(old)
        for i in range(hessian.group):
            level = torch.round(wanted[i], out=new[i]).clamp_(LOWEST, HIGHEST)
            wanted[i + 1 :].addr_(shifts[i + 1 :, i], old[i] - level)
        errors[rows] += old * scale - new * moved
        levels[rows], scales[number] = new, moved
