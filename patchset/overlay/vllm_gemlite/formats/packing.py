"""Small integers side by side in a word, the first in the lowest bits."""

import torch


def pack(values: torch.Tensor, bits: int, word: torch.dtype = torch.int32) -> torch.Tensor:
    """Pack the last dimension. Words are little-endian, so bytes are packed and then viewed."""
    per_byte = 8 // bits
    packed = values[..., ::per_byte].to(torch.uint8, copy=True).contiguous()
    for place in range(1, per_byte):
        packed |= values[..., place::per_byte].to(torch.uint8) << place * bits
    return _viewed(packed, word)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpack the last dimension into uint8."""
    packed = _viewed(words.contiguous(), torch.uint8)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=words.device)
    return (packed.unsqueeze(-1) >> shifts & (1 << bits) - 1).flatten(-2)


def _viewed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # A dimension of one counts as contiguous whatever its stride, which `view` would mind.
    return tensor.flatten().view(dtype).view(*tensor.shape[:-1], -1)
