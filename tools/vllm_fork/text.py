"""Bytes as text and back, and the one place that knows line ends and byte-order marks."""

import codecs
import re
import tomllib
from typing import Any, NamedTuple

from vllm_fork.errors import ForkError

_ENCODINGS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class IrregularText(ValueError):
    """A file has no plain form from which it could be restored."""


class Convention(NamedTuple):
    """How a UTF-8 file was saved."""

    has_mark: bool
    has_crlf: bool
    """Whether every line ends in CRLF."""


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


def encode_like(original: bytes, text: str) -> bytes:
    """Return text in the encoding of `original`, with its byte-order mark."""
    for mark, encoding in _ENCODINGS.items():
        if original.startswith(mark):
            return mark + text.encode(encoding)
    return text.encode()


def convention(content: bytes) -> Convention:
    has_crlf = 0 < content.count(b"\r\n") == content.count(b"\n")
    return Convention(content.startswith(codecs.BOM_UTF8), has_crlf)


def line_end(text: str) -> str:
    """Return what ends a line that is added to this text."""
    return "\r\n" if "\r\n" in text else "\n"


def to_lf(content: bytes) -> bytes:
    """Convert line ends to LF. A lone CR is one only in a file that has no other kind."""
    return content.replace(b"\r\n" if b"\n" in content else b"\r", b"\n")


def split_lines(content: bytes) -> list[bytes]:
    """Return the lines with their ends, as git counts them: a lone CR ends none."""
    return re.findall(rb"[^\n]*\n|[^\n]+", content)


def plain(content: bytes) -> bytes:
    """Return source with LF line ends, one at the end too, and no byte-order mark."""
    content = content.removeprefix(codecs.BOM_UTF8)
    if convention(content).has_crlf:
        content = to_lf(content)
    if b"\r" in content or decode(content) != content.decode(errors="replace"):
        raise IrregularText("the file has mixed line ends, or is not UTF-8")
    if content and not content.endswith(b"\n"):
        content += b"\n"
    return content


def saved_like(original: bytes, content: bytes) -> bytes:
    """Return a new version of a text file with the line ends and byte-order mark of `original`."""
    if not original or b"\0" in original or b"\0" in content:
        return content
    has_mark, has_crlf = convention(original)
    content = content.removeprefix(codecs.BOM_UTF8)
    if has_crlf:
        content = to_lf(content).replace(b"\n", b"\r\n")
    elif b"\r" not in original:
        content = to_lf(content)
    if has_mark:
        return codecs.BOM_UTF8 + content
    return content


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
