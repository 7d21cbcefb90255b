"""Marlin's product for experts, in torch: it reads its operands as the CUDA kernel does.

The rules are those of vLLM's csrc/moe/marlin_moe_wna16/. Only the weights' own order is not
Marlin's, since both sides of that are compiled code: `repack` keeps the words as they are.
"""

import torch
from vllm.scalar_type import ScalarType, scalar_types

from vllm_gemlite.formats import packing

TILES = (64, 128), (128, 64)
"""K and N of the smallest tiles. One must divide the matrix."""
KERNELS = {  # For a type of weight: the groups and the types of input that are compiled.
    scalar_types.uint4: ((-1, 32, 64, 128), (torch.float16, torch.bfloat16)),
    scalar_types.uint4b8: ((-1, 32, 64, 128), (torch.float16, torch.bfloat16)),
    scalar_types.uint8b128: ((-1, 32, 64, 128), (torch.float16, torch.bfloat16)),
    scalar_types.float4_e2m1f: ((32,), (torch.bfloat16,)),
}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def repack(words, k, n, bits):
    assert words.shape == (k * bits // 32, n)
    assert k % 16 == n % 64 == 0
    return words.reshape(k // 16, -1).clone()


def by_group(stored):
    """A thread holds eight outputs that are eight apart, side by side."""
    return stored.unflatten(-1, (-1, 8, 8)).transpose(-1, -2).flatten(-3)


def by_column(stored):
    """What applies to a finished sum is in the order of the sums: pairs, eight apart."""
    return stored.unflatten(-1, (-1, 4, 4, 2)).transpose(-2, -3).flatten(-4)


def evens_first(stored, width):
    """Undo the order in which a word's fields are turned into 16-bit pairs."""
    return stored.unflatten(-1, (-1, 2, width // 2)).transpose(-1, -2).flatten(-3)


def matrices(words, scales, zeros, kind, dtype, k, n):
    """Experts by inputs by outputs."""
    experts, groups, columns = scales.shape
    assert columns == n
    assert k % groups == 0
    assert words.shape == (experts, k // 16, n * kind.size_bits // 2)
    assert any(k % tile_k == n % tile_n == 0 for tile_k, tile_n in TILES), "Invalid thread config"
    compiled_groups, compiled_types = KERNELS[kind]
    assert (k // groups if groups > 1 else -1) in compiled_groups, "Unsupported shapes"
    assert dtype in compiled_types, "Unsupported shapes"
    assert (zeros is not None) == (kind == scalar_types.uint4)

    codes = packing.unpack(words.view(experts, -1, n).mT, kind.size_bits).mT
    if kind.is_floating_point():
        assert scales.dtype == torch.float8_e8m0fnu
        values, scales = FP4[codes.long()], evens_first(scales.float(), 4)
    elif zeros is None:
        assert scales.dtype == dtype
        values = codes.float() - kind.bias
    else:
        assert scales.dtype == dtype
        points = by_group(evens_first(packing.unpack(zeros, 4), 8))
        values = codes.float() - points.repeat_interleave(k // groups, 1)
    scales = by_group(scales) if groups > 1 else by_column(scales)
    return values * scales.float().repeat_interleave(k // groups, 1)


def gemm(
    x, output, words, bias, scales, overall_scale, zeros, _workspace,
    routes, expert_ids, padded_routes, route_weights, block, top_k, weigh, kind, m, n, k, *_,
):  # fmt: skip
    assert all(t is None or t.is_contiguous() for t in (x, output, words, bias, scales, zeros))
    assert x.shape == (m, k)
    assert output.shape == (m * top_k, n)
    assert overall_scale is None
    weights = matrices(words, scales, zeros, ScalarType.from_id(kind), x.dtype, k, n)
    for rows, expert in zip(routes[:padded_routes].view(-1, block), expert_ids, strict=False):
        rows = rows[rows < m * top_k].long()
        product = x[rows // top_k].float() @ weights[expert]
        if bias is not None:
            assert (bias.dtype, bias.shape[1]) == (x.dtype, n)
            product += by_column(bias[expert]).float()
        if weigh:
            product *= route_weights.flatten()[rows, None]
        output[rows] = product.to(x.dtype)
    return output
