"""The layers that gemlite's kernels can run, and what tells one compiled kernel from another."""

from typing import NamedTuple

import torch

from vllm_gemlite.formats.catalog import Format, Operands
from vllm_gemlite.gemm.device import Gpu

DTYPES = (torch.float16, torch.bfloat16)
"""The types of input that the kernels take."""
MAX_ELEMENTS = 2**31 - 1
"""The kernels' offsets are 32-bit."""


class Problem(NamedTuple):
    """All that tells one compiled kernel from another, apart from the config."""

    format: Format
    dtype: torch.dtype
    k: int
    n: int
    group: int
    one_zero: bool = False

    @classmethod
    def of(cls, format: Format, dtype: torch.dtype, operands: Operands) -> "Problem":
        words, n = operands.weight.shape
        k = words * format.per_word
        groups = len(operands.scales) if format.packed_integers else 1
        one_zero = operands.zeros is not None and operands.zeros.dim() == 0
        return cls(format, dtype, k, n, format.microscaled_group or k // groups, one_zero)

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        name = f"{self.format.name}-{dtype}-k{self.k}-n{self.n}-g{self.group}"
        return f"{name}-symmetric" if self.one_zero else name


def unsupported_reason(
    format: Format, gpu: Gpu | None, dtype: torch.dtype, shape: tuple[int, int], group: int = -1
) -> str | None:
    """Why gemlite cannot run a layer whose shape is K and N, or None. A group of -1 is a row."""
    k, n = shape
    if gpu is None:
        return "gemlite needs an NVIDIA GPU"
    needed = format.min_capability(dtype)
    if gpu.capability < needed:
        only = " in float16" if format.min_capability(torch.bfloat16) < needed else ""
        return (
            f"gemlite needs compute capability {needed / 10} for {format.name}{only}, "
            f"and the {gpu.name} has {gpu.capability / 10}"
        )
    if dtype not in DTYPES:
        return f"gemlite needs float16 or bfloat16 activations, not {dtype}"
    unit = format.microscaled_group or format.per_word
    if k % unit:
        return f"{format.weights} needs a multiple of {unit} input features, not {k}"
    if group != -1 and (group < 1 or k % group):
        return f"gemlite needs a group size that divides the {k} input features, not {group}"
    if k // format.per_word * n > MAX_ELEMENTS:
        return f"gemlite cannot address {k} by {n} weights"
    return None
