"""Keep FlashInfer from loading kernels that were compiled from its unpatched sources.

It prefers those of the package `flashinfer-jit-cache`, and then those that it compiled earlier,
which it keeps by its version. Its own check of that package can be turned off by a variable, and
in some releases raises, so a new `__version__` would not do.
"""

import re

from vllm_fork.errors import ForkError
from vllm_fork.series.stack import Stack

NAME = "flashinfer-python"
SETTINGS = "flashinfer/jit/env.py"
SOURCES = "flashinfer/data"
"""Where the wheel has its repository's `csrc/` and `include/`."""

_DESCRIBES_A_KERNEL = re.compile(rb"jit_spec|JitSpec|\bcute\b")
_PREBUILT = b'importlib.util.find_spec("flashinfer_jit_cache") is not None'
_BUNDLED = b'"data" / "aot"'  # Only some builds of the package have that folder.
_COMPILED_EARLIER = b"FLASHINFER_CACHE_DIR / flashinfer_version /"


def changes_kernels(stack: Stack) -> bool:
    """Return whether a series changes a kernel's source, or Python that generates or builds one."""
    for path in (change.path for change in stack.changes):
        if not path.startswith("flashinfer/"):
            continue
        if not path.endswith(".py") or path.startswith(("flashinfer/jit/", f"{SOURCES}/")):
            return True
        if any(_DESCRIBES_A_KERNEL.search(source or b"") for source in stack.read(path)):
            return True
    return False


def compiling_afresh(stack: Stack, version: str) -> bytes:
    """Return `SETTINGS` such that every kernel is compiled from this wheel's sources."""
    settings = stack.repository.read(stack.tip, SETTINGS) or b""
    for old, new in (
        (_PREBUILT, b"False  # Its kernels lack this build's patches."),
        (_COMPILED_EARLIER, b'FLASHINFER_CACHE_DIR / "%b" /' % version.encode()),
    ):
        if settings.count(old) != 1:
            raise ForkError(
                f"The series changes kernels of {stack.pin}, and prebuilt ones could hide that: "
                f"{SETTINGS} does not choose them in a way that this vllm-fork knows.",
                "Upgrade vllm-fork, or park the patches to kernels.",
            )
        settings = settings.replace(old, new)
    return settings.replace(_BUNDLED, b'"data" / "no-aot"')
