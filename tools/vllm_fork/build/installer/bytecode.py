"""The `__pycache__` files of modules that change."""

import importlib.util
import marshal
import os
import sys
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from .install import Row
from .transaction import File

_CHECKED_HASH = (0b11).to_bytes(4, "little")


def is_generated(path: str, row: Row) -> bool:
    """Return whether an entry of `RECORD` is bytecode that the installer made."""
    return path.endswith(".pyc") and not row.hash


def refresh(
    site: Path, changes: Mapping[str, File | None], recompile: bool
) -> dict[str, File | None]:
    """Return the changes that drop these modules' bytecode, for every Python, and compile anew."""
    list_folder = cache(_list_folder)
    refreshed: dict[str, File | None] = {}
    for path, source in changes.items():
        if not path.endswith(".py") or path.startswith("../"):
            continue
        parent, module = os.path.split(path.removesuffix(".py"))
        folder = os.path.join(parent, "__pycache__")
        for name in list_folder(site / folder):
            if name.startswith(f"{module}.") and name.endswith(".pyc"):
                refreshed[f"{folder}/{name}"] = None
        if source and recompile:
            name = f"{module}.{sys.implementation.cache_tag}.pyc"
            refreshed[f"{folder}/{name}"] = _compile(source.content, site / path)
    return refreshed


def _list_folder(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


def _compile(source: bytes, path: Path) -> File | None:
    """Return bytecode that Python checks against its source's hash, as PEP 552 describes."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code = compile(source, path, "exec", dont_inherit=True, optimize=0)
    except (SyntaxError, ValueError):  # pip passes over such a file too.
        return None
    header = importlib.util.MAGIC_NUMBER + _CHECKED_HASH + importlib.util.source_hash(source)
    return File(header + marshal.dumps(code))
