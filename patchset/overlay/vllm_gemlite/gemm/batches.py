"""From any input of a layer to the matrices that a kernel takes."""

import bisect
import math
from collections.abc import Callable, Sequence

import torch

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned.


def multiply_any_shape(
    x: torch.Tensor,
    n: int,
    k: int,
    most_rows: int,
    multiply: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """Apply `multiply`, which wants a contiguous, aligned matrix of 1 to `most_rows` rows."""
    shape = x.shape
    if shape[-1] != k:
        raise ValueError(f"The layer has {k} input features, not {shape[-1]}.")
    if len(shape) == 2 and 0 < shape[0] <= most_rows:  # Each view would cost microseconds.
        return multiply(_dense(x, k))
    if x.numel() == 0:
        return x.new_empty(*shape[:-1], n)
    matrix = x.reshape(-1, k)
    if len(matrix) <= most_rows:
        output = multiply(_dense(matrix, k))
    else:
        parts = matrix.tensor_split(math.ceil(len(matrix) / most_rows))
        output = torch.cat([multiply(_dense(part, k)) for part in parts])
    return output.view(*shape[:-1], n)


def bucket_index(buckets: Sequence[int], rows: int) -> int:
    """The place of the first bucket that holds so many rows, or of the last."""
    return min(bisect.bisect_left(buckets, rows), len(buckets) - 1)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if it is contiguous and aligned, or else a copy that is."""
    if tensor.data_ptr() % _ALIGNMENT or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _dense(x: torch.Tensor, k: int) -> torch.Tensor:
    if x.stride() != (k, 1) or x.data_ptr() % _ALIGNMENT:
        return x.new_empty(x.shape).copy_(x)
    return x
