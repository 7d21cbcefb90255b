"""Line ends and byte-order marks: set aside for a merge, and restored after it."""

import codecs

from vllm_fork.rebase.syntax.source import AmbiguousMerge
from vllm_fork.text import decode


def plain(text: bytes) -> bytes:
    """Return the text with LF line ends, one at the end too, and no byte-order mark."""
    text = text.removeprefix(codecs.BOM_UTF8)
    if convention(text)[1]:
        text = text.replace(b"\r\n", b"\n")
    if b"\r" in text or decode(text) != text.decode(errors="replace"):
        raise AmbiguousMerge("the file has mixed line ends, or is not UTF-8")
    return text if text.endswith(b"\n") or not text else text + b"\n"


def saved_like(original: bytes, text: bytes) -> bytes:
    """Return plain text with the line ends and byte-order mark of `original`."""
    has_mark, has_crlf = convention(original)
    if has_crlf:
        text = text.replace(b"\n", b"\r\n")
    return codecs.BOM_UTF8 + text if has_mark else text


def convention(text: bytes) -> tuple[bool, bool]:
    """Return whether the text has a byte-order mark, and whether its lines end in CRLF."""
    return text.startswith(codecs.BOM_UTF8), 0 < text.count(b"\r\n") == text.count(b"\n")
