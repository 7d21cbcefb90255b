"""Bytes as text and back: those of git and of programs, and files that people edit by hand."""

import codecs
import tomllib
from typing import Any

from vllm_fork.errors import ForkError


def decode(data: bytes) -> str:
    """Return bytes as text, without loss and whatever the locale."""
    return data.decode(errors="surrogateescape")


def encode(text: str) -> bytes:
    """Return the bytes that `decode` made this text from."""
    return text.encode(errors="surrogateescape")


def as_utf8(raw: bytes) -> bytes:
    """Drop a byte-order mark, and convert the UTF-16 that PowerShell's `>` writes."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace").encode()
    return raw.removeprefix(codecs.BOM_UTF8)


def as_text(raw: bytes, name: str) -> str:
    """Decode a file that a person saved, or raise an error that gives `name` and the line."""
    content = as_utf8(raw)
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ForkError(f"{name}, line {line}, is not UTF-8.", "Save it as UTF-8.") from None


def parse_toml(raw: bytes, name: str) -> dict[str, Any]:
    """Parse a TOML file that a person saved, or raise an error that gives `name`."""
    try:
        document = tomllib.loads(as_text(raw, name))
        repr(document)  # What the parser lets pass may still be too large to name in a message.
    except tomllib.TOMLDecodeError as error:
        raise ForkError(f"{name} is not valid TOML: {error}.") from None
    except RecursionError:
        raise ForkError(f"{name} is nested too deeply to be read.") from None
    except ValueError:
        raise ForkError(f"{name} has a number with too many digits.") from None
    return document
