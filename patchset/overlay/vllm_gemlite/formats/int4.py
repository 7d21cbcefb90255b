"""The int4 kernel's layout of 4-bit weights, which serves every batch size.

A thread loads 16 bytes and finds in them just the codes that the tensor core wants from that
thread, so weights go from memory to the multiplication with no exchange between threads. Its two
outputs are neighbours, so their scales are one word too.
"""

from typing import Literal, NamedTuple

import torch
from torch.nn.functional import pad

from vllm_gemlite.formats import packing, slicing
from vllm_gemlite.formats.catalog import Operands

GROUPS = (32, 64, 128)
WHOLE_ROW = -1
PADDING = 128
"""N and K are padded to a multiple of this, so that no load of weights needs a mask."""
SYMMETRIC_ZERO = 8
_SCALE_LIMITS = {torch.float16: 2.0**7, torch.bfloat16: 2.0**27}
"""The kernel multiplies scales by powers of two. From these sizes on, they would overflow."""

Zeros = Literal["symmetric", "integer", "float"]

# N is (block, lane group, nibble) and K is (slab, word, byte, lane, half). In memory they are
# slab, block, lane group, lane, word, and within a word half, byte, nibble.
_TO_MEMORY = (3, 0, 1, 6, 4, 7, 5, 2)
_FROM_MEMORY = (1, 2, 7, 0, 4, 6, 3, 5)


class Int4Weights(NamedTuple):
    """The tensors and the shape of a layer with K inputs and N outputs."""

    words: torch.Tensor
    """int32: slabs of 64 inputs, by blocks of 16 outputs, by 128."""
    scales: torch.Tensor
    """Groups by outputs, in the type of the activations."""
    zeros: torch.Tensor | None
    """None if symmetric; eight outputs to an int32 if integers; else shaped as the scales."""
    n: int
    k: int
    group: int

    @property
    def zeros_kind(self) -> Zeros:
        if self.zeros is None:
            return "symmetric"
        return "float" if self.zeros.is_floating_point() else "integer"


def group_of(operands: Operands) -> int:
    """The group size of 4-bit operands, or `WHOLE_ROW`."""
    groups = len(operands.scales)
    return WHOLE_ROW if groups == 1 else len(operands.weight) * 8 // groups


def can_hold(operands: Operands) -> bool:
    """Whether these 4-bit operands have a group size, a zero and scales that the kernel takes."""
    if group_of(operands) not in (*GROUPS, WHOLE_ROW):
        return False
    zeros, scales = operands.zeros, operands.scales
    if zeros is not None and zeros.dim() == 0 and zeros != SYMMETRIC_ZERO:
        return False
    return not (scales.abs() >= _SCALE_LIMITS[scales.dtype]).any()


def repack(operands: Operands, zeros_kind: Zeros) -> Int4Weights:
    """Convert from gemlite's layout, which is GPTQ's."""
    n, k, group = operands.weight.shape[1], len(operands.weight) * 8, group_of(operands)
    more_n, more_k = -n % PADDING, -k % PADDING
    words = operands.weight.new_zeros((k + more_k) // 64, (n + more_n) // 16, 128)
    for rows in slicing.spans(n, k, slicing.weights_per_slice(n * k), 16):
        codes = packing.unpack(operands.weight.T[rows], 4)
        codes = pad(codes, (0, more_k, 0, -len(codes) % 16))
        in_order = codes.view(len(codes) // 16, 8, 2, -1, 4, 2, 4, 2).permute(_TO_MEMORY)
        words[:, rows.start // 16 : -(-rows.stop // 16)] = packing.pack(in_order.flatten(2), 4)

    def padded(values: torch.Tensor) -> torch.Tensor:
        more_groups = 0 if group == WHOLE_ROW else more_k // group
        return pad(values, (0, more_n, 0, more_groups)).contiguous()

    zeros = None
    if zeros_kind != "symmetric":
        assert operands.zeros is not None
        zeros = padded(operands.zeros)
        if zeros_kind == "integer":
            zeros = packing.pack(zeros, 4)
    return Int4Weights(words, padded(operands.scales), zeros, n, k, group)


def unrepack(weights: Int4Weights) -> Operands:
    """Convert back to gemlite's layout."""
    n, k = weights.n, weights.k
    groups = 1 if weights.group == WHOLE_ROW else k // weights.group
    words = packing.pack(_codes(weights.words)[:n, :k], 4).T.contiguous()
    if weights.zeros is None:
        zeros = torch.tensor(SYMMETRIC_ZERO, dtype=torch.int32, device=words.device)
    else:
        zeros = _zero_points(weights)[:groups, :n].contiguous()
    return Operands(words, weights.scales[:groups, :n].contiguous(), zeros)


def dequantize(weights: Int4Weights, first: int, last: int) -> torch.Tensor:
    """The float32 weights of outputs `first` to `last`, by K. `first` is a multiple of 16."""
    last = min(last, weights.n)
    codes = _codes(weights.words[:, first // 16 : -(-last // 16)])[: last - first]
    scales, zeros = (
        each[:, first:last].T.unsqueeze(2).float()
        for each in (weights.scales, _zero_points(weights))
    )
    groups = codes.view(len(codes), len(weights.scales), -1)
    return ((groups - zeros) * scales).flatten(1)[:, : weights.k]


def _codes(words: torch.Tensor) -> torch.Tensor:
    """Outputs by inputs, with the padding."""
    slabs, blocks, _ = words.shape
    in_memory = packing.unpack(words, 4).view(slabs, blocks, 8, 4, 4, 2, 2, 2)
    return in_memory.permute(_FROM_MEMORY).reshape(blocks * 16, slabs * 64)


def _zero_points(weights: Int4Weights) -> torch.Tensor:
    """Shaped and typed as the scales."""
    if weights.zeros is None:
        return torch.full_like(weights.scales, SYMMETRIC_ZERO)
    if weights.zeros_kind == "integer":
        return packing.unpack(weights.zeros, 4).to(weights.scales.dtype)
    return weights.zeros
