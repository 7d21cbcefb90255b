"""Python source as bytes, with the byte offsets of its syntax tree."""

import ast
import re
from functools import cached_property
from typing import Literal, Protocol

from vllm_fork.pysource.parsing import parse

_STRING = b"(?s:%b)" % b"|".join(
    [rb"%b(?:\\.|[^\\])*?%b" % (quote * 3, quote * 3) for quote in (b"'", b'"')]
    + [rb"%b(?:\\.|[^\\\n])*?%b" % (quote, quote) for quote in (b"'", b'"')]
)
_TOKEN = re.compile(rb"#.*|%b|[\w\x80-\xff]+|[^\s,()\\]" % _STRING)

TOO_DEEP = "the file has an expression or a block that is nested too deeply to merge by syntax"


class AmbiguousMerge(Exception):
    """A merge has no single right answer. The text says why."""


Keep = Literal["both", "the patch", "all three"]
"""Whose lines to take in a conflict. All three stand between markers, with the base's."""


class LineMerge(Protocol):
    def __call__(
        self, base: bytes, upstream: bytes, ours: bytes, keep: Keep | None = None
    ) -> tuple[bytes, bool]:
        """Return git's merge of three texts, and whether it is free of markers."""


class Source:
    """A parsed file, which turns the positions of its nodes into byte offsets."""

    def __init__(self, text: bytes) -> None:
        if (module := parse(text)) is None:
            raise AmbiguousMerge("the file cannot be parsed")
        self.text = text
        self.module = module

    @cached_property
    def _lines(self) -> list[int]:
        return [0, *(newline.end() for newline in re.finditer(b"\n", self.text))]

    def start(self, node: ast.AST) -> int:
        return self._lines[node.lineno - 1] + node.col_offset  # type: ignore[attr-defined,no-any-return]

    def end(self, node: ast.AST) -> int:
        return self._lines[node.end_lineno - 1] + node.end_col_offset  # type: ignore[attr-defined,no-any-return]

    def line_start(self, offset: int) -> int:
        return self.text.rfind(b"\n", 0, offset) + 1

    def line_end(self, offset: int) -> int:
        """Return the offset just after the newline of the line that holds `offset`."""
        return self.text.find(b"\n", offset) + 1 or len(self.text)

    def indent(self, offset: int) -> bytes:
        line = self.text[self.line_start(offset) : self.line_end(offset)]
        return line[: len(line) - len(line.lstrip(b" \t"))]


def tokens(text: bytes) -> list[bytes]:
    """Return the words, strings, comments and operators: all that re-wrapping leaves as it is."""
    return _TOKEN.findall(text)


def comments(text: bytes) -> list[bytes]:
    return [token.rstrip() for token in tokens(text) if token.startswith(b"#")]


def reindent(text: bytes, old: bytes, new: bytes) -> bytes:
    """Move every line after the first, except within a string that is not a docstring."""
    if old == new:
        return text
    line_break = re.compile(rb"\n%b(?=.)" % old)
    moved, position = [], 0
    for token in re.finditer(rb"#.*|%b" % _STRING, text):
        if b"\n" in token[0] and not _is_docstring(text, token):
            moved += [line_break.sub(b"\n" + new, text[position : token.start() + 1]), token[0][1:]]
            position = token.end()
    return b"".join(moved) + line_break.sub(b"\n" + new, text[position:])


def _is_docstring(text: bytes, string: re.Match[bytes]) -> bool:
    before = text[: string.start()].rstrip(b"rR \t")
    return before.endswith(b"\n") and not before.rstrip().endswith((b"(", b"[", b"{", b",", b"\\"))
