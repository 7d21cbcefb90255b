"""Quantize a 16-bit matrix of outputs by inputs, a slice at a time."""

from collections.abc import Sequence

import torch

from vllm_gemlite.formats import hqq, packing, slicing
from vllm_gemlite.formats.catalog import BLOCK, FP4_MAX, FP8, FP8_MAX, Format, Operands

_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_SMALLEST_SCALE = 1e-6
_TINY = torch.finfo(torch.float32).tiny


def quantize(
    weight: torch.Tensor, format: Format, group: int = -1, parts: Sequence[int] | None = None
) -> Operands:
    """Quantize to `format`. HQQ fits each matrix of a fused layer, of height `parts`, alone."""
    at_once = slicing.weights_per_slice(weight.numel())
    if format.packed_integers:
        return hqq.quantize(weight, format.bits, group, parts or [len(weight)], at_once)
    if format.microscaled_group:
        return _microscaled(weight, format, format.microscaled_group, at_once)
    if format.weights == "fp8_block":
        return _blocks(weight, at_once)
    return _rows(weight, format.weights == "int8", at_once)


def columns_adjacent(scales: torch.Tensor) -> torch.Tensor:
    """Microscales, outputs by groups, laid out so that a tile's lie side by side."""
    return scales.T.contiguous().T


def _rows(weight: torch.Tensor, integers: bool, at_once: int) -> Operands:
    n, k = weight.shape
    values = weight.new_empty(n, k, dtype=torch.int8 if integers else FP8)
    scales = weight.new_empty(n, 1, dtype=torch.float32)
    for rows in slicing.spans(n, k, at_once):
        largest = weight[rows].abs().amax(1, keepdim=True).float()
        scales[rows] = (largest / (127 if integers else FP8_MAX)).clamp(min=_SMALLEST_SCALE)
        scaled = weight[rows] / scales[rows]
        values[rows] = scaled.round() if integers else _to_fp8(scaled)
    return Operands(values.T, scales.view(1, -1))


def _blocks(weight: torch.Tensor, at_once: int) -> Operands:
    n, k = weight.shape
    values = weight.new_empty(n, k, dtype=FP8)
    scales = weight.new_empty(-(-n // BLOCK), -(-k // BLOCK), dtype=torch.float32)
    for rows in slicing.spans(n, k, at_once, BLOCK):
        for columns in slicing.spans(k, BLOCK, at_once, BLOCK):
            tile = weight[rows, columns]
            height, width = tile.shape
            padded = torch.nn.functional.pad(tile, (0, -width % BLOCK, 0, -height % BLOCK)).float()
            blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
            own = (blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX).clamp(min=_SMALLEST_SCALE)
            values[rows, columns] = _to_fp8(blocks.div_(own)).view(padded.shape)[:height, :width]
            scales[_in_blocks(rows), _in_blocks(columns)] = own[:, 0, :, 0]
    return Operands(values.T, scales.T)


def _in_blocks(span: slice) -> slice:
    return slice(span.start // BLOCK, -(-span.stop // BLOCK))


def _microscaled(weight: torch.Tensor, format: Format, group: int, at_once: int) -> Operands:
    n, k = weight.shape
    largest_value = FP4_MAX if format.bits == 4 else FP8_MAX
    tensor_scale = None
    if format.weights == "nvfp4":
        low, high = weight.aminmax()
        largest = torch.maximum(-low, high).float()
        tensor_scale = (largest / largest_value).clamp(min=_SMALLEST_SCALE) / FP8_MAX
    values = weight.new_empty(
        n, k // format.per_word, dtype=torch.uint8 if format.bits == 4 else FP8
    )
    scales = weight.new_empty(k // group, n, dtype=torch.uint8 if tensor_scale is None else FP8).T
    for rows in slicing.spans(n, k, at_once):
        groups = weight[rows].float().unflatten(1, (-1, group))
        ideal = groups.abs().amax(2) / largest_value
        if tensor_scale is None:  # The next power of two, stored as its biased exponent.
            exponents = ideal.log2().ceil().clamp(min=-30)
            scales[rows], divisors = exponents + 127, exponents.exp2()
        else:
            scales[rows] = _to_fp8(ideal / tensor_scale)
            divisors = (scales[rows].float() * tensor_scale).clamp(min=_TINY)
        scaled = (groups / divisors.unsqueeze(2)).flatten(1)
        values[rows] = _to_fp4(scaled) if format.bits == 4 else _to_fp8(scaled)
    return Operands(values.T, scales, weight_scale=tensor_scale)


def _to_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _to_fp4(values: torch.Tensor) -> torch.Tensor:
    magnitudes = torch.bucketize(values.abs(), values.new_tensor(_FP4_MIDPOINTS), out_int32=True)
    return packing.pack(
        magnitudes.to(torch.uint8) | (values < 0).to(torch.uint8) << 3, 4, torch.uint8
    )
