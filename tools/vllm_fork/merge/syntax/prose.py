"""Comments and docstrings, which both sides can change without changing what the code does."""

import ast
import re
from collections.abc import Iterator

from vllm_fork.merge.syntax.source import AmbiguousMerge, LineMerge, tokens
from vllm_fork.pysource.parsing import parse

_DOCSTRING = re.compile(rb'''(?s)(\s*[rR]?)("""|\'\'\')(.*)\2''')
_DIRECTIVE = re.compile(rb"(?m)^#!|coding[:=]|\bfmt: *o(n|ff)")


def merge_comments(base: bytes, upstream: bytes, ours: bytes, by_line: LineMerge) -> bytes:
    """Return both sides' versions of the same comment lines, upstream's first."""
    if any(_DIRECTIVE.search(text) for text in (base, upstream, ours)):
        raise AmbiguousMerge("both sides changed the same comment, and a tool obeys it")
    return by_line(base, upstream, ours, "both")[0]


def merge_line_ends(upstream: bytes, ours: bytes) -> bytes:
    """Return both sides' comments at the end of one line."""
    return upstream.rstrip() + ours


def merge_docstrings(base: bytes, upstream: bytes, ours: bytes, by_line: LineMerge) -> bytes:
    """Return a docstring with the lines that either side added.

    Where both reworded the same line, the patch's wording stays: it may be the text of `--help`.
    """
    parts = [match for text in (base, upstream, ours) if (match := _DOCSTRING.fullmatch(text))]
    if len(parts) < 3 or len({(part[1].strip(), part[2]) for part in parts}) > 1:
        raise AmbiguousMerge("both sides changed a docstring, and it is not in the same quotes")
    old, theirs, mine = (part[3] + b"\n" for part in parts)
    only_added = {*old.splitlines()} <= {*theirs.splitlines()} & {*mine.splitlines()}
    body, _ = by_line(old, theirs, mine, "both" if only_added else "the patch")
    return parts[1][1] + parts[1][2] + body[:-1] + parts[1][2]


def is_prose(token: bytes) -> bool:
    """Return whether a token is a comment, or a string in a docstring's quotes."""
    return token.startswith((b"#", b'"""', b"'''"))


def is_same_code(one: bytes, other: bytes) -> bool:
    """Return whether two files differ in layout, comments and docstrings at most."""
    words = [[token for token in tokens(text) if not is_prose(token)] for text in (one, other)]
    return words[0] == words[1] and list(_code(one)) == list(_code(other))


def docstrings(text: bytes) -> list[str]:
    """Return a file's docstrings, those of its fields included."""
    module = parse(text)
    docstrings = map(_docstring, ast.walk(module)) if module else ()
    return [docstring for docstring in docstrings if docstring is not None]


def _docstring(node: ast.AST) -> str | None:
    match node:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return text
    return None


def _code(text: bytes) -> Iterator[object]:
    """The syntax tree without docstrings, as a flat sequence."""
    pending: list[object] = [parse(text) or text]
    while pending:
        match value := pending.pop():
            case ast.AST():
                yield type(value)
                pending += [child for _, child in ast.iter_fields(value)]
            case list():
                kept = [statement for statement in value if _docstring(statement) is None]
                yield len(kept)
                pending += kept
            case _:
                yield repr(value)
