"""Hooks find their arguments by name, and fail at import if upstream has renamed one."""

import inspect
from collections.abc import Callable
from typing import Any


def binder(method: Callable[..., object], *needed: str) -> Callable[..., dict[str, Any]]:
    """A function that gives a call's arguments by name."""
    names = list(inspect.signature(method).parameters)
    if missing := [name for name in needed if name not in names]:
        raise TypeError(f"timings needs {method.__qualname__} to take {', '.join(missing)}")
    return lambda *args, **kwargs: dict(zip(names, args, strict=False), **kwargs)
