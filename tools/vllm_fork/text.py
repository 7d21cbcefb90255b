"""Bytes as text and back: those of git and of programs, and files that people edit by hand."""

import codecs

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
