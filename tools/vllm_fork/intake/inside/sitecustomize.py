"""Make any Python that a script starts find the packages beside this file, even without torch.

`sitecustomize.txt` lists them. A module of theirs that needs a missing package is imported empty,
so that its `__file__` can be read. Using anything else of it raises the original error.
"""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGES: set[str] = set()


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        try:
            super().exec_module(module)
        except ModuleNotFoundError as error:
            if (error.name or self.name).partition(".")[0] == self.name.partition(".")[0]:
                raise
            _empty(module, error)


def _empty(module: ModuleType, error: ModuleNotFoundError) -> None:
    """What a module defined before it failed may be half done, so none of it is kept."""
    namespace = vars(module)
    for name in [name for name in namespace if not name.startswith("__")]:
        if f"{module.__name__}.{name}" not in sys.modules:
            del namespace[name]

    def refuse(name: str) -> None:
        if name.startswith("__") or PathFinder.find_spec(name, namespace.get("__path__", [])):
            raise AttributeError(name)
        raise error

    namespace["__getattr__"] = refuse


class _Finder:
    """Comes before the current folder, and before the finder of an editable install."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path or [_HERE])
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


def _hide_own_site_packages() -> None:
    """For an interpreter that the script names by its path, which has its own site-packages."""
    get_paths = sysconfig.get_paths

    def paths(*args: Any, **options: Any) -> dict[str, str]:
        return {**get_paths(*args, **options), "purelib": _HERE, "platlib": _HERE}

    site.getsitepackages = lambda prefixes=None: [_HERE]
    sysconfig.get_paths = paths


if __name__ == "sitecustomize":
    with open(os.path.join(_HERE, "sitecustomize.txt"), encoding="utf-8") as listing:
        _PACKAGES.update(listing.read().split())
    sys.meta_path.insert(0, _Finder)
    if not _HERE.startswith(os.path.join(sys.prefix, "")):
        _hide_own_site_packages()
