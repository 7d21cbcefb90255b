"""Change a value in `fork.toml`, and keep the rest of the file as its author wrote it."""

from typing import Any

import tomlkit

from vllm_fork.errors import ForkError
from vllm_fork.patchset import config
from vllm_fork.patchset.config import Pin
from vllm_fork.text import as_text, line_end, to_lf

_NAME = "patchset/fork.toml"


def with_pin(raw: bytes, pin: Pin) -> bytes:
    """Return the bytes of `fork.toml` with one pin replaced, or that of a package added."""
    document = _read(raw)
    if pin.name not in document["pins"]:
        document["format"] = config.FORMAT_WITH_PACKAGES
        table = f"\n[pins.{pin.name}]\n"
        document = _read(_write(document, raw).rstrip() + b"\n" + table.encode())
    values = {key: getattr(pin, key) for key in ("version", "sha256", "git", "rev", "commit")}
    _update(document["pins"][pin.name], values)
    if pin.wheels:
        wheels = {arch: pin.wheels.get(arch) for arch in (config.ANY, *config.ARCHITECTURES)}
        if "wheels" in document["pins"][pin.name]:
            _update(document["pins"][pin.name]["wheels"], wheels)
        else:
            document["pins"][pin.name]["wheels"] = pin.wheels
    else:
        document["pins"][pin.name].pop("wheels", None)
    written = _write(document, raw)
    if config.parse(written, _NAME).pins[pin.name] != pin:
        raise ForkError(
            f"The pin cannot be written into {_NAME} as it is laid out.",
            f"Give it a table of its own, [pins.{pin.name}].",
        )
    return written


def with_release(raw: bytes, key: str, value: str | int) -> bytes:
    """Return the bytes of `fork.toml` with one key of `[release]` set."""
    document = _read(raw)
    document["release"][key] = value
    written = _write(document, raw)
    config.parse(written, "The new fork.toml")
    return written


def with_feature_patches(raw: bytes, patches: dict[str, list[str]]) -> bytes:
    """Return the bytes of `fork.toml` with the `patches` of some features replaced."""
    document = _read(raw)
    for name, wanted in patches.items():
        entries = document["features"][name]["patches"]
        for position in reversed(range(len(entries))):
            if entries[position] not in wanted:
                del entries[position]
        entries.extend([entry for entry in wanted if entry not in entries])
    written = _write(document, raw)
    config.parse(written, "The new fork.toml")
    return written


def _read(raw: bytes) -> Any:
    return tomlkit.parse(to_lf(as_text(raw, _NAME).encode()))


def _write(document: Any, original: bytes) -> bytes:
    return tomlkit.dumps(document).replace("\n", line_end(as_text(original, _NAME))).encode()


def _update(table: Any, values: dict[str, str | None]) -> None:
    for key, value in values.items():
        if value is None:
            table.pop(key, None)
        elif table.get(key) != value:
            table[key] = value
