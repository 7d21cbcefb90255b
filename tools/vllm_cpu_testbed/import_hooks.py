"""Run code around the import of a module, whenever and from wherever that happens."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

Hook = Callable[[ModuleType], AbstractContextManager[None]]


def around_import(name: str, hook: Hook) -> None:
    """Execute the module `name` inside the context `hook(module)`."""
    sys.meta_path.insert(0, _Finder(name, hook))


class _Finder:
    def __init__(self, name: str, hook: Hook) -> None:
        self.name = name
        self.hook = hook

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin, self.hook)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, hook: Hook) -> None:
        super().__init__(name, path)
        self.hook = hook

    def exec_module(self, module: ModuleType) -> None:
        with self.hook(module):
            super().exec_module(module)
