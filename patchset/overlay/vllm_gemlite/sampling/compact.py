"""`logit_bias` and `allowed_token_ids` as one compact object, which sequences share."""

from __future__ import annotations

import weakref
from functools import cached_property

import msgspec
import numpy as np

MAX_SMALL = 1024
"""Stock vLLM takes this many entries. Up to here, `SamplingParams` keeps its dict and its list."""


class Mask(msgspec.Struct, frozen=True, eq=False, omit_defaults=True, dict=True, weakref=True):
    """A request's two masks. With nothing but a key, it refers to one that was sent before."""

    key: bytes
    vocab_size: int = 0
    allowed: bytes = b""
    """32-bit token ids. If there are none, every token is allowed."""
    biased: bytes = b""
    """32-bit token ids."""
    biases: bytes = b""
    """A 64-bit float for each of those, as the request gave it."""

    def __deepcopy__(self, memo: object) -> Mask:
        return self

    @property
    def is_large(self) -> bool:
        return max(len(self.allowed), len(self.biased)) > 4 * MAX_SMALL

    def row(self) -> np.ndarray:
        """Return what the mask adds to a row of logits."""
        row = np.full(self.vocab_size, -np.inf if self.allowed else 0.0, np.float32)
        row[_ids(self.allowed)] = 0.0
        row[_ids(self.biased)] += np.frombuffer(self.biases, np.float64)
        return row

    @cached_property
    def unpacked(self) -> tuple[list[int] | None, dict[int, float] | None]:
        """`allowed_token_ids` and `logit_bias` again."""
        biases = np.frombuffer(self.biases, np.float64).tolist()
        logit_bias = dict(zip(_ids(self.biased).tolist(), biases, strict=True))
        return _ids(self.allowed).tolist() or None, logit_bias or None

    @cached_property
    def bias_bans(self) -> bool:
        """Whether any bias is minus infinity."""
        return bool(np.isneginf(np.frombuffer(self.biases, np.float64)).any())

    @property
    def bans(self) -> bool:
        """Whether the mask can rule a token out, and not only make it unlikely."""
        return bool(self.allowed) or self.bias_bans

    @cached_property
    def permitted_count(self) -> int:
        return int.from_bytes(self._permitted_bits, "little").bit_count()

    def permits(self, token: int) -> bool:
        if not 0 <= token < self.vocab_size:
            return False
        return bool(self._permitted_bits[token >> 3] >> (token & 7) & 1)

    @cached_property
    def _permitted_bits(self) -> bytes:
        return np.packbits(self.row() > -np.inf, bitorder="little").tobytes()


def _ids(packed: bytes) -> np.ndarray:
    return np.frombuffer(packed, np.int32)


_in_use: weakref.WeakValueDictionary[tuple[object, ...], Mask] = weakref.WeakValueDictionary()


def intern(mask: Mask) -> Mask:
    """Return this process's one mask with these contents."""
    return _in_use.setdefault((mask.vocab_size, mask.allowed, mask.biased, mask.biases), mask)
