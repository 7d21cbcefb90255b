"""The wheel's version: `<upstream>+<label>.<number>.[<variant>.]g<digest>`."""

import re
from hashlib import sha256

from packaging.version import Version

from vllm_fork import records
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Patchset
from vllm_fork.patchset.variant import NO_FEATURE, Variant
from vllm_fork.text import encode

FORMAT = 1
"""Raise this whenever the same patchset would build to different bytes."""
SPLICE = "splice"
"""The default build's mode. That of a build from source names its tools and its output."""

_DIGITS = 10
_LONGEST_FEATURES = 40


def digest(patchset: Patchset, mode: str = SPLICE) -> str:
    """Return the checksum of everything that decides the wheel's contents."""
    total = sha256(f"{FORMAT} {mode}\0".encode())
    for path, file in sorted(patchset.files.items()):
        total.update(encode(f"{path}\0{file.executable:d} {len(file.content)}\0"))
        total.update(file.content)
    parked = [patch.pin for series in patchset.series.values() for patch in series.parked]
    if any(pin.is_local for pin in (*patchset.config.pins.values(), *parked)):
        total.update(b"without local paths\0")  # A manifest with them has the plain digest.
    if variant := patchset.config.variant:
        pin = patchset.config.pins[VLLM]
        total.update(records.encode([variant, pin.describe(), sorted(pin.wheels.items())]))
        for package in patchset.patched_packages:
            total.update(records.encode(package))
    return total.hexdigest()


def of(patchset: Patchset, upstream: str, mode: str = SPLICE, base: str | None = None) -> str:
    """Return the version of the wheel that this patchset builds.

    `base` is the checksum of the wheel to splice into, which counts where no pin has it.
    """
    config = patchset.config
    local = [config.label, str(config.number)]
    if config.variant:
        local += _segments(config.variant, Version(upstream))
    is_given = config.variant and config.variant.base_wheel
    if base and not is_given and base not in config.pins[VLLM].wheels.values():
        mode = f"{mode} into {base}"
    local.append(f"g{digest(patchset, mode)[:_DIGITS]}")
    return str(Version(f"{Version(upstream).public}+{'.'.join(local)}"))


def of_package(patchset: Patchset, name: str) -> str:
    """Return the version of another package's wheel. Only its own series and pin decide it."""
    pin, label = patchset.config.pins[name], patchset.config.label
    facts = FORMAT, pin.commit, sorted(pin.wheels.items()), patchset.series[name].fingerprint
    return f"{pin.version}+{label}.g{sha256(records.encode(facts)).hexdigest()[:_DIGITS]}"


def is_of_package(file_name: str, label: str) -> bool:
    """Return whether a file is another package's wheel that a fork with this label built."""
    return bool(re.fullmatch(rf"\w+-[^-+]+\+{label}\.g[0-9a-f]{{{_DIGITS}}}-.+\.whl", file_name))


def _segments(variant: Variant, base: Version) -> list[str]:
    """`base` and `features` sort before `g`, so an installer prefers a release's default wheel.

    vLLM takes a version with "cpu" in it for that of a CPU build: the base's stays, and a
    feature's must not get in.
    """
    segments = []
    if variant.base_wheel:
        segments += ["base", base.local] if base.local else ["base"]
    if variant.features is not None:
        names = ".".join(variant.features).replace("-", ".") or NO_FEATURE
        fits = len(names) <= _LONGEST_FEATURES and "cpu" not in names
        segments += ["features", names] if fits else ["features"]
    return segments


def in_file_name(name: str, label: str) -> str | None:
    """Return the version of a wheel that a fork with this label built; None for any other file."""
    match = re.fullmatch(rf"{VLLM}-([^-+]+\+{label}\.\d+\.(?:\w+\.)*g[0-9a-f]+)-.+\.whl", name)
    return match[1] if match else None
