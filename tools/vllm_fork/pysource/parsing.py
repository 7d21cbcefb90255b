"""Parse Python source that may be invalid."""

import ast
import warnings
from functools import lru_cache

_SMALL = 20_000
"""In bytes. A tree takes about 40 times the memory of its text, so few large ones are cached."""


def parse(text: bytes) -> ast.Module | None:
    """Return the syntax tree, or None for anything but valid Python.

    It is cached, since several checks read the same few files in turn.
    """
    return _parse_small(text) if len(text) < _SMALL else _parse_large(text)


def _parse(text: bytes) -> ast.Module | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


_parse_small = lru_cache(maxsize=256)(_parse)
_parse_large = lru_cache(maxsize=24)(_parse)
