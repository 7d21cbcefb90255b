"""Replace the items of a TOML list, or the keys of a table, and leave every other byte as it is."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_fork.text import as_text, encode_like, line_end

Replacements = Mapping[str, Sequence[str]]
"""For each entry that changes, those that take its place. With none, it is removed."""

_TOKEN = re.compile(
    r'''(?P<comment>\#[^\r\n]*)
    | """(?:\\.|[^\\])*?"{3,5} | \'\'\'.*?\'{3,5}
    | "(?:\\.|[^"\\])*" | \'[^\']*\'
    | [\w-]+ | \S''',
    re.VERBOSE | re.DOTALL,
)
_PROBE = "\0"


def successors(
    entries: Sequence[str], replacements: Replacements
) -> list[tuple[str, Sequence[str]]]:
    """Return each entry with those that stand in its place. No replacement makes a duplicate."""
    taken = {entry for entry in entries if entry in replacements.get(entry, [entry])}
    pairs: list[tuple[str, Sequence[str]]] = []
    for entry in entries:
        wanted = replacements.get(entry, [entry])
        pairs.append((entry, [new for new in wanted if new == entry or new not in taken]))
        taken.update(wanted)
    return pairs


def replace(raw: bytes, name: str, key: Sequence[str], replacements: Replacements) -> bytes:
    """Return a valid TOML file with entries of the list or table at `key` replaced."""
    text = as_text(raw, name)
    entries = _value_at(text, key)
    positions = _positions(text, key, replacements)
    edits = [
        (positions[entry].pop(0), new_entries)
        for entry, new_entries in successors(list(entries), replacements)
        if entry in replacements
    ]
    for position, new_entries in sorted(edits, reverse=True):
        text = _rewrite(text, position, new_entries, is_key=isinstance(entries, dict))
    return encode_like(raw, text)


def _tokens(text: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(text) if not token["comment"]]


def _value_at(text: str, key: Sequence[str]) -> Any:
    value: Any = tomllib.loads(text)
    for part in key:
        value = value.get(part, {})
    return value


def _positions(text: str, key: Sequence[str], replacements: Replacements) -> dict[str, list[int]]:
    """Return the numbers of the tokens that spell each entry under `key`.

    The same text may be under another key, so the parser is asked where a probe in its place lands.
    """
    positions: dict[str, list[int]] = {}
    for position, token in enumerate(_tokens(text)):
        entry = token[0]
        if entry.startswith(('"', "'")):
            entry = tomllib.loads(f"entry = {entry}")["entry"]
        if entry in replacements:
            probed = text[: token.start()] + json.dumps(_PROBE) + text[token.end() :]
            if _PROBE in _value_at(probed, key):
                positions.setdefault(entry, []).append(position)
    return positions


def _rewrite(text: str, position: int, new_entries: Sequence[str], is_key: bool) -> str:
    """Replace the list item, or the key with its value, that is at one token."""
    tokens = _tokens(text)
    first, last = position, position
    if is_key:
        last += 2
        while tokens[first - 1][0] == ".":
            first -= 2
    start, end = tokens[first].start(), tokens[last].end()
    has_commas = not is_key or tokens[first - 1][0] in ("{", ",")
    if not new_entries:
        if has_commas and tokens[last + 1][0] == ",":
            text = _cut(text, *tokens[last + 1].span())
        text = _cut(text, start, end)
        if is_key and tokens[first - 1][0] == "," and tokens[last + 1][0] == "}":
            text = _cut(text, *tokens[first - 1].span())
        return text

    indent = text[text.rfind("\n", 0, start) + 1 : start]
    separator = " " if indent.strip() else line_end(text) + indent
    if has_commas:
        separator = f",{separator}"
    before, after = text[start : tokens[position].start()], text[tokens[position].end() : end]
    items = [before + json.dumps(entry, ensure_ascii=False) + after for entry in new_entries]
    return text[:start] + separator.join(items) + text[end:]


def _cut(text: str, start: int, end: int) -> str:
    """Remove a span with the blanks after it, and its line if nothing else is on that."""
    head, tail = text[:start], text[end:].lstrip(" \t")
    line_start = head.rfind("\n") + 1
    rest_of_line, _, later_lines = tail.partition("\n")
    if not head[line_start:].strip() and not rest_of_line.strip():
        return head[:line_start] + later_lines
    return head + tail
