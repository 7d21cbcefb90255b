"""Put text from patches, tests and upstream into Markdown so that it stays text."""

import re
from collections.abc import Iterable

from vllm_fork import console


def text(raw: str) -> str:
    """No markup, and nothing that a forge would turn into a mention, a reference or a link."""
    line = console.printable(raw).replace("\n", " ")
    escaped = re.sub(r"[\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[@#]|:(?=//)|\bwww(?=\.)", r"\g<0>&ZeroWidthSpace;", escaped)


def block(lines: Iterable[str], language: str = "") -> list[str]:
    body = [console.printable(line) for line in lines]
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", " ".join(body))))
    return [fence + language, *body, fence]


def table(headings: list[str], rows: Iterable[Iterable[object]]) -> list[str]:
    cells = [headings, ["---"] * len(headings), *([text(str(c)) for c in row] for row in rows)]
    return [f"| {' | '.join(row)} |" for row in cells]
