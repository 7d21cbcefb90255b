"""Line ends and byte-order marks: set aside for a merge, and restored after it."""

import codecs

from vllm_fork.rebase.syntax.source import Doubt
from vllm_fork.text import decode


def plain(text: bytes) -> bytes:
    """With LF line ends, one at the end too, and no byte-order mark."""
    text = text.removeprefix(codecs.BOM_UTF8)
    if convention(text)[1]:
        text = text.replace(b"\r\n", b"\n")
    if b"\r" in text or decode(text) != text.decode(errors="replace"):
        raise Doubt("the file has mixed line ends, or is not UTF-8")
    return text if text.endswith(b"\n") or not text else text + b"\n"


def saved_like(original: bytes, text: bytes) -> bytes:
    has_mark, has_crlf = convention(original)
    return codecs.BOM_UTF8 * has_mark + (text.replace(b"\n", b"\r\n") if has_crlf else text)


def convention(text: bytes) -> tuple[bool, bool]:
    return text.startswith(codecs.BOM_UTF8), 0 < text.count(b"\r\n") == text.count(b"\n")
