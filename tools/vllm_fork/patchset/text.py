"""Files that people edit by hand, in whichever encoding their editor chose."""

import codecs

from vllm_fork.errors import ForkError


def as_utf8(raw: bytes) -> bytes:
    """Drop a byte-order mark, and convert the UTF-16 that PowerShell's `>` writes."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace").encode()
    return raw.removeprefix(codecs.BOM_UTF8)


def as_text(raw: bytes, name: str) -> str:
    content = as_utf8(raw)
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ForkError(f"{name}, line {line}, is not UTF-8.", "Save it as UTF-8.") from None
