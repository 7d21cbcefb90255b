"""The wheel's private copy of gemlite."""

import functools
import hashlib
import importlib
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[1] / "_vendor" / "gemlite"


@functools.cache
def gemlite() -> Any:
    """Importing gemlite initializes CUDA, which only a worker that uses it may do."""
    return importlib.import_module("vllm_gemlite._vendor.gemlite")


@functools.cache
def version() -> str:
    """Changes with the source of any kernel, or with how it is launched."""
    sources = [
        *sorted(FOLDER.glob("triton_kernels/*.py")),
        FOLDER / "quant_utils.py",
        *(Path(__file__).with_name(name) for name in ("activations.py", "launch.py")),
    ]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return f"{gemlite().__version__}-{digest.hexdigest()[:10]}"
