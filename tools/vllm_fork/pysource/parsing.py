"""Parse Python source that may be invalid."""

import ast
import warnings
from functools import lru_cache


@lru_cache(maxsize=24)
def parse(text: bytes) -> ast.Module | None:
    """Return the syntax tree, or None for anything but valid Python.

    It is cached, since several checks read the same few files in turn.
    """
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
