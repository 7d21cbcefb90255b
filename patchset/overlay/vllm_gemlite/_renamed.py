"""Keep the overlay's earlier names importable, for forks whose patches still use them.

When you rename something that a released patch imports, add a row here. If the patch's lines
change too, point the row at an adapter in `_legacy/`. Nothing is imported until it is asked for.
"""

import functools
import importlib.abc
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

MODULES: dict[str, str] = {
    "vllm_gemlite.embedding": "vllm_gemlite.host",
    "vllm_gemlite.embedding.arguments": "vllm_gemlite.host.arguments",
    "vllm_gemlite.embedding.logs": "vllm_gemlite.host.logs",
    "vllm_gemlite.embedding.streams": "vllm_gemlite.host.streams",
    "vllm_gemlite.engine": "vllm_gemlite.backend",
    "vllm_gemlite.engine.building": "vllm_gemlite._legacy.gemlite",
    "vllm_gemlite.engine.configuring": "vllm_gemlite._legacy.gemlite",
    "vllm_gemlite.engine.startup": "vllm_gemlite._legacy.gemlite",
    "vllm_gemlite.quantization.hqq_stream": "vllm_gemlite.backend.loading",
    "vllm_gemlite.timings.hooks": "vllm_gemlite._legacy.timings_hooks",
    "vllm_gemlite.timings.switch": "vllm_gemlite.timings.options",
}
"""A module or package that is gone, and the one that now has its attributes."""

ATTRIBUTES: dict[str, str] = {
    "vllm_gemlite.quantization.names:GEMLITE_METHODS": (
        "vllm_gemlite.backend.registry:GEMLITE_METHODS"
    ),
    "vllm_gemlite.quantization.names:gemlite_configs": (
        "vllm_gemlite.backend.registry:gemlite_configs"
    ),
    "vllm_gemlite.embedding.arguments:sharing_argv": (
        "vllm_gemlite._legacy.host_arguments:sharing_argv"
    ),
    "vllm_gemlite.embedding.streams:stream": "vllm_gemlite._legacy.host_streams:stream",
    "vllm_gemlite.timings.drafts:send_drafts": "vllm_gemlite._legacy.timings_drafts:send_drafts",
    "vllm_gemlite.timings.messages:timed_message_stream": (
        "vllm_gemlite._legacy.timings_messages:timed_message_stream"
    ),
    "vllm_gemlite.timings.responses:timed_response": (
        "vllm_gemlite._legacy.timings_responses:timed_response"
    ),
    "vllm_gemlite.timings.responses:timed_response_stream": (
        "vllm_gemlite._legacy.timings_responses:timed_response_stream"
    ),
    "vllm_gemlite.timings.switch:switch_timings": (
        "vllm_gemlite.timings.options:apply_timings_option"
    ),
    "vllm_gemlite.timings.switch:warn_without_timings": (
        "vllm_gemlite._legacy.timings_switch:warn_without_timings"
    ),
}
"""`old.module:name` and `new.module:name`. The old module is in `MODULES`, or still exists."""


def install() -> None:
    """Make `import` find the old names."""
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def __init__(self) -> None:
        self._with_old_attributes = {name.partition(":")[0] for name in ATTRIBUTES}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MODULES:
            is_package = any(old.startswith(f"{name}.") for old in MODULES)
            return ModuleSpec(name, _ForwardingLoader(), is_package=is_package)
        if name not in self._with_old_attributes:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and spec.origin is not None:
            spec.loader = _ExtendingLoader(name, spec.origin)
        return spec


class _ForwardingLoader(importlib.abc.Loader):
    """Makes an empty module that looks up every attribute in its successor."""

    def exec_module(self, module: ModuleType) -> None:
        _add_old_attributes(module)
        importlib.import_module(MODULES[module.__name__])


class _ExtendingLoader(SourceFileLoader):
    """Loads a module that still exists, and gives it back the attributes that it has lost."""

    def exec_module(self, module: ModuleType) -> None:
        _add_old_attributes(module)
        super().exec_module(module)


def _add_old_attributes(module: ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(_resolve, module.__name__)


def _resolve(module: str, name: str) -> object:
    if f"{module}:{name}" in ATTRIBUTES:
        return pkgutil.resolve_name(ATTRIBUTES[f"{module}:{name}"])
    if f"{module}.{name}" in MODULES:
        return importlib.import_module(f"{module}.{name}")
    if module in MODULES and not name.startswith("__"):
        return getattr(importlib.import_module(MODULES[module]), name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
