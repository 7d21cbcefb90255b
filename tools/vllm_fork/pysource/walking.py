"""Visit only the part of a syntax tree that lies on given lines."""

import ast
import bisect
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_fork.pysource.nodes import Definition
from vllm_fork.pysource.parsing import parse

_LONG = 16


def is_on(node: ast.AST, lines: Sequence[int]) -> bool:
    """Return whether a node is on any of the sorted `lines`. One with no position always is."""
    if not hasattr(node, "lineno"):
        return True
    first = _first_line(node)
    at = bisect.bisect_left(lines, first)
    return at < len(lines) and lines[at] <= getattr(node, "end_lineno", first)


def has_line(lines: Sequence[int], line: int) -> bool:
    """Return whether a line is one of the sorted `lines`."""
    at = bisect.bisect_left(lines, line)
    return at < len(lines) and lines[at] == line


def walk(text: bytes, lines: Sequence[int] | None) -> Iterator[tuple[ast.AST, ...]]:
    """Yield each node on the lines, or with None every node, as the path to it from the module."""
    module = parse(text)
    if module is None:
        return
    pending: list[tuple[ast.AST, ...]] = [(module,)]
    while pending:
        path = pending.pop()
        yield path
        children = list(ast.iter_child_nodes(path[-1]) if lines is None else _on(path[-1], lines))
        pending += [(*path, child) for child in reversed(children)]


def definitions_at(text: bytes, line: int) -> list[ast.stmt]:
    """Return the classes and functions around a line, or else its top-level assignment."""
    around = [path[-1] for path in walk(text, [line]) if isinstance(path[-1], ast.stmt)]
    definitions: list[ast.stmt] = [node for node in around if isinstance(node, Definition)]
    return definitions or [n for n in around[:1] if isinstance(n, ast.Assign | ast.AnnAssign)]


def near(nodes: list[Any], first: int, last: int) -> range:
    """Return the positions in a list of nodes that can be on the lines from `first` to `last`.

    Statements and elements stand in order, so a long list of them is searched and not read.
    """
    if len(nodes) < _LONG:
        return range(len(nodes))
    try:
        start = bisect.bisect_left(nodes, first, key=lambda node: node.end_lineno)
        return range(start, bisect.bisect_right(nodes, last, key=_first_line))
    except AttributeError:  # Some have no position, such as the key of `**rest` in a dict.
        return range(len(nodes))


def _on(node: ast.AST, lines: Sequence[int]) -> Iterator[ast.AST]:
    for _, value in ast.iter_fields(node) if lines else ():
        children = value if isinstance(value, list) else [value]
        for position in near(children, lines[0], lines[-1]):
            if isinstance(children[position], ast.AST) and is_on(children[position], lines):
                yield children[position]


def _first_line(node: Any) -> int:
    decorators = getattr(node, "decorator_list", None)
    return int(decorators[0].lineno if decorators else node.lineno)
