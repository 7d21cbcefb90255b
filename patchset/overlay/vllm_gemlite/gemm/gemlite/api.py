"""The wheel's private copy of gemlite."""

from __future__ import annotations

import functools
import hashlib
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from triton import Config
    from triton.runtime import Autotuner

FOLDER = Path(__file__).parents[2] / "_vendor" / "gemlite"

_LAUNCH_REVISION = 1
"""Raise this when a change to how we launch the kernels makes saved tuning results misleading."""
_EARLIER_DIGESTS = {"f1290a6508": "2b61376ffc"}
"""What released wheels called kernels that take the same tiles. Users have results under it."""


@functools.cache
def load() -> ModuleType:
    """Import gemlite. That initializes CUDA, which only a worker that uses it may do."""
    return importlib.import_module("vllm_gemlite._vendor.gemlite")


@functools.cache
def version() -> str:
    """gemlite's version, and a digest that changes with the source of any of its kernels."""
    sources = [*sorted(FOLDER.glob("triton_kernels/*.py")), FOLDER / "quant_utils.py"]
    content = b"".join(source.read_bytes() for source in sources)
    digest = hashlib.sha256(content + b"%d" % _LAUNCH_REVISION).hexdigest()[:10]
    return f"{load().__version__}-{_EARLIER_DIGESTS.get(digest, digest)}"


@contextmanager
def fixed_config(autotuner: Autotuner, config: Config) -> Iterator[None]:
    """Make one of gemlite's autotuners launch `config`. With only one, it consults nothing."""
    configs, autotuner.configs = autotuner.configs, [config]
    try:
        yield
    finally:
        autotuner.configs = configs
