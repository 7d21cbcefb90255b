"""Quantize a 16-bit matrix of outputs by inputs."""

from collections.abc import Sequence

import torch

from vllm_gemlite.formats import packing
from vllm_gemlite.formats.catalog import BLOCK, FP4_MAX, FP8, FP8_MAX, Format, Operands

_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_SMALLEST_SCALE = 1e-6

# The hqq package's defaults.
_HQQ_STEPS = 20
_HQQ_NORM = 0.7
_HQQ_PENALTY = 10.0


def quantize(
    weight: torch.Tensor, format: Format, group: int = -1, parts: Sequence[int] | None = None
) -> Operands:
    """Quantize to `format`. HQQ fits each matrix of a fused layer, of height `parts`, alone."""
    if format.packed_integers:
        fitted = [hqq(part, format.bits, group) for part in weight.split(parts or len(weight))]
        codes, scales, zeros = (torch.cat(each) for each in zip(*fitted, strict=True))
        return Operands(
            packing.pack(codes, format.bits).T.contiguous(),
            scales.T.to(weight.dtype).contiguous(),
            zeros.T.to(weight.dtype).contiguous(),
        )
    if format.microscaled_group:
        return _microscaled(weight.float().unflatten(1, (-1, format.microscaled_group)), format)
    if format.weights == "fp8_block":
        return _blocks(weight.float())
    largest = weight.abs().amax(1, keepdim=True).float()
    scales = (largest / (127 if format.weights == "int8" else FP8_MAX)).clamp(min=_SMALLEST_SCALE)
    values = weight / scales
    values = values.round().to(torch.int8) if format.weights == "int8" else _to_fp8(values)
    return Operands(values.T, scales.view(1, -1))


def hqq(
    weight: torch.Tensor, bits: int, group: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Half-quadratic quantization (Badri and Shaji, 2023): codes, scales and zero points.

    The scale spans each group's range. The zero point is then fitted under a norm that forgives
    outliers, by turns shrinking the residual and solving for the zero that leaves just that.
    """
    top = 2**bits - 1
    groups = weight.float().reshape(-1, weight.shape[1] if group == -1 else group)
    low, high = groups.aminmax(dim=1, keepdim=True)
    steps = torch.where(high - low <= 1e-4, 1.0, top / (high - low)).clamp(max=2e4)
    zeros = (-low * steps).round() if bits == 4 else -low * steps

    def encode() -> torch.Tensor:
        return (groups * steps + zeros).round().clamp(0, top)

    least_error = torch.inf
    for _ in range(_HQQ_STEPS):
        codes = encode()
        residual = groups - (codes - zeros) / steps
        size = residual.abs()
        outliers = (size - 1 / _HQQ_PENALTY * size ** (_HQQ_NORM - 1)).relu() * residual.sign()
        zeros = (codes - (groups - outliers) * steps).mean(1, keepdim=True)
        if not (error := size.mean().item()) < least_error:
            break
        least_error = error
    rows = len(weight)
    return encode().to(torch.uint8).view(rows, -1), (1 / steps).view(rows, -1), zeros.view(rows, -1)


def columns_adjacent(scales: torch.Tensor) -> torch.Tensor:
    """Microscales, outputs by groups, laid out so that a tile's lie side by side."""
    return scales.T.contiguous().T


def _blocks(weight: torch.Tensor) -> Operands:
    outputs, inputs = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -inputs % BLOCK, 0, -outputs % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX).clamp(min=_SMALLEST_SCALE)
    values = _to_fp8(blocks / scales).view(padded.shape)[:outputs, :inputs].contiguous()
    return Operands(values.T, scales[:, 0, :, 0].T)


def _microscaled(groups: torch.Tensor, format: Format) -> Operands:
    ideal = groups.abs().amax(2) / (FP4_MAX if format.bits == 4 else FP8_MAX)
    tensor_scale = None
    if format.weights == "nvfp4":
        tensor_scale = ideal.max().clamp(min=_SMALLEST_SCALE) / FP8_MAX
        scales = _to_fp8(ideal / tensor_scale)
        divisors = (scales.float() * tensor_scale).clamp(min=torch.finfo(torch.float32).tiny)
    else:  # The next power of two, stored as its biased exponent.
        exponents = ideal.log2().ceil().clamp(min=-30)
        scales, divisors = (exponents + 127).to(torch.uint8), exponents.exp2()
    values = (groups / divisors.unsqueeze(2)).flatten(1)
    weight = _to_fp4(values) if format.bits == 4 else _to_fp8(values)
    return Operands(weight.T, columns_adjacent(scales), weight_scale=tensor_scale)


def _to_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _to_fp4(values: torch.Tensor) -> torch.Tensor:
    magnitudes = torch.bucketize(values.abs(), values.new_tensor(_FP4_MIDPOINTS), out_int32=True)
    return packing.pack(
        magnitudes.to(torch.uint8) | (values < 0).to(torch.uint8) << 3, 4, torch.uint8
    )
