"""Other projects' own 4-bit quantizers. Each takes a matrix and returns what it makes of it."""

import ctypes
import math
from pathlib import Path

import torch

_Q4_K, _SUPER_BLOCK = 12, 256


def plain_rounding(weight: torch.Tensor, group: int = 64) -> torch.Tensor:
    """To the nearest of 16 levels that span each group."""
    groups = weight.float().unflatten(1, (-1, group))
    low, high = groups.aminmax(dim=2, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-9)
    return torch.flatten(((groups - low) / step).round() * step + low, 1)


def sinq(weight: torch.Tensor) -> torch.Tensor:
    """The sinq package, with its default method, in groups of 64."""
    from sinq.quantizer import Quantizer

    codes, meta = Quantizer.quantize(
        weight.float(), None, nbits=4, group_size=64, axis=1, method="sinq_quantAux", device="cpu"
    )
    meta["compute_dtype"] = torch.float32
    values: torch.Tensor = Quantizer.dequantize(codes, meta)
    return values.float().view(weight.shape)


class Ggml:
    """llama.cpp's Q4_K, from its library."""

    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))

    def quantize(self, weight: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
        """Rows that are no whole super-blocks are joined until they are."""
        values = weight.float().contiguous()
        width = math.lcm(values.shape[1], _SUPER_BLOCK)
        blocks = torch.empty(values.numel(), dtype=torch.uint8)
        if importance is not None:
            importance = importance.repeat(width // len(importance))
        sizes = map(ctypes.c_int64, (0, values.numel() // width, width))
        source, target = _address(values), _address(blocks)
        self.library.ggml_quantize_chunk(_Q4_K, source, target, *sizes, _address(importance))
        result = torch.empty_like(values)
        self.library.dequantize_row_q4_K(target, _address(result), ctypes.c_int64(result.numel()))
        return result


def _address(tensor: torch.Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())
