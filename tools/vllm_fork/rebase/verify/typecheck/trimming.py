"""Empty the functions that do not matter, which halves the time that ty and parsing take.

ty knows a function by its signature. Only a body that yields, or sets an attribute or a global,
changes what ty says elsewhere. A function that is laid out unusually is left as it is.
"""

import re
from dataclasses import dataclass

_FUNCTION = re.compile(
    rb"(?m)^( {0,4})(?:async )?def \w+\((?:.*|.*\n(?:\1 .*\n|\n)*?\1\).*):\n"
    rb"((?:\1 .*\n|\n|#.*\n|(?!\1 ) +#.*\n)+)"
)
_EFFECTS = (b"yield", b"global ", b") = ", b"as self.", b"for self.")
_SETS_ATTRIBUTE = re.compile(rb"(?:self|cls)\.\w+(?:(?:,.*)? *=[^=]|: )")
_IS_STUB = re.compile(rb"(\.\.\.|pass|NotImplementedError.*|\"\"\")\s*\Z")
_WORD = re.compile(rb"\w+")


@dataclass(frozen=True)
class Wanted:
    """The functions that are on one of these lines, or have one of these words."""

    lines: frozenset[int] = frozenset()
    words: frozenset[str] = frozenset()


def trim(text: bytes, wanted: Wanted) -> bytes:
    """Return source in which only the wanted functions have a body. Every line keeps its number.

    A bracket that closes left of its `def` makes the result invalid; use the original then.
    """
    words = {word.encode() for word in wanted.words}
    parts, position, line = [], 0, 1
    for function in _FUNCTION.finditer(text):
        first = line + text.count(b"\n", position, function.start())
        line = first + function[0].count(b"\n")
        indent, body = function.groups()
        is_on_a_line = not wanted.lines.isdisjoint(range(first, line))
        if not (is_on_a_line or _has_any(function[0], words)) and _can_go(body):
            body = indent + b" return" + b"\n" * body.count(b"\n")
        parts += [text[position : function.start(2)], body]
        position = function.end()
    return b"".join([*parts, text[position:]])


def _has_any(text: bytes, words: set[bytes]) -> bool:
    return any(word in text for word in words) and not words.isdisjoint(_WORD.findall(text))


def _can_go(body: bytes) -> bool:
    ends_in_a_string = body.count(b'"""') % 2 or body.count(b"'''") % 2
    has_effect = any(words in body for words in _EFFECTS) or _SETS_ATTRIBUTE.search(body)
    return not (ends_in_a_string or has_effect or _IS_STUB.search(body[-80:]))
