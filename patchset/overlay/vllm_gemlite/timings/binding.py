"""Find a decorated method's arguments by name."""

import inspect
from collections.abc import Callable
from typing import Any


def binder(method: Callable[..., object], *needed: str) -> Callable[..., dict[str, Any]]:
    """Return a function that maps the arguments of a call to their names.

    Raises if `method` lacks a name in `needed`, so that a rename upstream fails at import.
    """
    names = list(inspect.signature(method).parameters)
    missing = [name for name in needed if name not in names]
    if missing:
        raise TypeError(f"timings needs {method.__qualname__} to take {', '.join(missing)}")
    return lambda *args, **kwargs: dict(zip(names, args, strict=False), **kwargs)
