"""Put text from patches, tests and upstream into Markdown so that it stays text."""

import re
from collections.abc import Iterable

from vllm_fork import console


def text(raw: str) -> str:
    """Escape text, so that a forge finds no markup, mention, reference or link in it."""
    line = console.printable(raw).replace("\n", " ")
    escaped = re.sub(r"[\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[@#]|:(?=//)|\bwww(?=\.)", r"\g<0>&ZeroWidthSpace;", escaped)


def block(lines: Iterable[str], language: str = "") -> list[str]:
    """Return the lines of a code block, with a fence that its content cannot close."""
    body = [console.printable(line) for line in lines]
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", " ".join(body))))
    return [fence + language, *body, fence]


def table(headings: list[str], rows: Iterable[Iterable[object]]) -> list[str]:
    """Return the lines of a table, with each cell escaped."""
    cells = [headings, ["---"] * len(headings), *([text(str(c)) for c in row] for row in rows)]
    return [f"| {' | '.join(row)} |" for row in cells]
