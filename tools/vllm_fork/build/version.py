"""The wheel's version: `<upstream>+<label>.<number>.g<digest>`."""

import re
from hashlib import sha256

from packaging.version import Version

from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Patchset
from vllm_fork.text import encode

FORMAT = 1
"""Raise this whenever the same patchset would build to different bytes."""
SPLICE = "splice"
"""The default build's mode. That of a build from source names its tools and its output."""

_DIGITS = 10


def digest(patchset: Patchset, mode: str = SPLICE) -> str:
    """Return the checksum of everything that decides the wheel's contents."""
    total = sha256(f"{FORMAT} {mode}\0".encode())
    for path, file in sorted(patchset.files.items()):
        total.update(encode(f"{path}\0{file.executable:d} {len(file.content)}\0"))
        total.update(file.content)
    return total.hexdigest()


def of(patchset: Patchset, upstream: str, mode: str = SPLICE) -> str:
    """Return the version of the wheel that this patchset builds."""
    config = patchset.config
    local = f"{config.label}.{config.number}.g{digest(patchset, mode)[:_DIGITS]}"
    return f"{Version(upstream).public}+{local}"


def in_file_name(name: str, label: str) -> str | None:
    """Return the version of a wheel that a fork with this label built; None for any other file."""
    found = re.fullmatch(rf"{VLLM}-([^-+]+\+{label}\.\d+\.g[0-9a-f]+)-.+\.whl", name)
    return found[1] if found else None
