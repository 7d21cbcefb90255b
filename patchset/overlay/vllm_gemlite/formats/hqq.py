"""Half-quadratic quantization (Badri and Shaji, 2023), with the hqq package's defaults.

The scale spans each group's range. The zero point is then fitted under a norm that forgives
outliers, by turns shrinking the residual and solving for the zero that leaves just that.
"""

import itertools
from collections.abc import Sequence

import torch

from vllm_gemlite.formats import packing, slicing
from vllm_gemlite.formats.catalog import Operands

_STEPS = 20
_NORM = 0.7
_PENALTY = 10.0


def quantize(
    weight: torch.Tensor, bits: int, group: int, parts: Sequence[int], at_once: int
) -> Operands:
    """Fit each of the matrices of height `parts` alone, working on `at_once` weights at a time."""
    n, k = weight.shape
    group = k if group == -1 else group
    words = weight.new_empty(k * bits // 32, n, dtype=torch.int32)
    scales, zeros = weight.new_empty(k // group, n), weight.new_empty(k // group, n)
    for first, last in itertools.pairwise(itertools.accumulate(parts, initial=0)):
        spans = list(slicing.spans(last - first, k, at_once))
        slices = [_Slice(weight[first:last][rows], bits, group) for rows in spans]
        if not weight.is_meta:
            _fit(slices, (last - first) * k)
        for rows, each in zip(spans, slices, strict=True):
            columns, height = slice(first + rows.start, first + rows.stop), len(each.weight)
            codes = each.encode(each.groups()).view(height, k)
            words[:, columns] = packing.pack(codes, bits).T
            scales[:, columns] = (1 / each.steps).view(height, -1).T
            zeros[:, columns] = each.zeros.view(height, -1).T
    return Operands(words, scales, zeros)


class _Slice:
    """Some rows of a matrix, with the inverse scale and the zero point of each of their groups."""

    def __init__(self, weight: torch.Tensor, bits: int, group: int) -> None:
        self.weight, self.group, self.top = weight, group, 2**bits - 1
        low, high = self.groups().aminmax(dim=1, keepdim=True)
        self.steps = torch.where(high - low <= 1e-4, 1.0, self.top / (high - low)).clamp(max=2e4)
        self.zeros = (-low * self.steps).round() if bits == 4 else -low * self.steps

    def groups(self) -> torch.Tensor:
        return self.weight.float().reshape(-1, self.group)

    def encode(self, groups: torch.Tensor) -> torch.Tensor:
        return (groups * self.steps + self.zeros).round_().clamp_(0, self.top)

    def improve(self) -> torch.Tensor:
        """Move the zero points one step. Returns the sum of the errors before it."""
        groups = self.groups()
        codes = self.encode(groups)
        residual = groups - (codes - self.zeros) / self.steps
        size = residual.abs()
        outliers = (size - 1 / _PENALTY * size ** (_NORM - 1)).relu_().mul_(residual.sign_())
        self.zeros = codes.sub_((groups - outliers).mul_(self.steps)).mean(1, keepdim=True)
        return size.sum(1).double().sum()  # In float64, the order of the sum does not matter.


def _fit(slices: list[_Slice], count: int) -> None:
    """Step until the error of the whole matrix no longer falls."""
    least_error = torch.inf
    for _ in range(_STEPS):
        sums = torch.stack([each.improve() for each in slices])
        error = (sums.sum() / count).float().item()
        if not error < least_error:
            break
        least_error = error
