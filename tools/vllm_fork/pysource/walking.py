"""Visit only the part of a syntax tree that lies on given lines."""

import ast
import bisect
from collections.abc import Iterator, Sequence

from vllm_fork.pysource.nodes import Definition
from vllm_fork.pysource.parsing import parse


def is_on(node: ast.AST, lines: Sequence[int]) -> bool:
    """Return whether a node is on any of the sorted `lines`. One with no position always is."""
    if not hasattr(node, "lineno"):
        return True
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    at = bisect.bisect_left(lines, first)
    return at < len(lines) and lines[at] <= getattr(node, "end_lineno", first)


def walk(text: bytes, lines: Sequence[int] | None) -> Iterator[tuple[ast.AST, ...]]:
    """Yield each node on the lines, or with None every node, as the path to it from the module."""
    module = parse(text)
    if module is None:
        return
    pending: list[tuple[ast.AST, ...]] = [(module,)]
    while pending:
        path = pending.pop()
        yield path
        children = [c for c in ast.iter_child_nodes(path[-1]) if lines is None or is_on(c, lines)]
        pending += [(*path, child) for child in reversed(children)]


def definitions_at(text: bytes, line: int) -> list[ast.stmt]:
    """Return the classes and functions around a line, or else its top-level assignment."""
    around = [path[-1] for path in walk(text, [line]) if isinstance(path[-1], ast.stmt)]
    definitions: list[ast.stmt] = [node for node in around if isinstance(node, Definition)]
    return definitions or [n for n in around[:1] if isinstance(n, ast.Assign | ast.AnnAssign)]
