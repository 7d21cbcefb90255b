"""Class fields that compile, but not in an order that works."""

import ast
import itertools
from collections.abc import Iterator

from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import name_of
from vllm_fork.rebase.finding import Finding
from vllm_fork.series.delta import FileDelta


def newly_disordered(old: list[FileDelta], new: list[FileDelta]) -> list[Finding]:
    """Return a problem for each required field that now follows one with a default."""
    found = [(file, *each) for file in new for each in _faults(file)]
    if not found:
        return []
    before = {detail for file in old for _, detail in _faults(file)}
    return [Finding("field", f.path, where, text) for f, where, text in found if text not in before]


def _faults(file: FileDelta) -> Iterator[tuple[str, str]]:
    ours = set(file.added_lines)
    for *_, node in walking.walk(file.after, file.added_lines):
        if isinstance(node, ast.ClassDef) and _is_positional(node):
            for first, second in itertools.pairwise(_fields(node)):
                is_mixed = (first.lineno in ours) != (second.lineno in ours)
                if is_mixed and _has_default(first) and not _has_default(second):
                    a, b = map(name_of, (first, second))
                    yield node.name, f"the required field `{b}` follows `{a}`, which has a default"


def _is_positional(node: ast.ClassDef) -> bool:
    marks = " ".join(map(ast.unparse, [*node.decorator_list, *node.bases, *node.keywords]))
    return "kw_only" not in marks and any(w in marks for w in ("dataclass", "NamedTuple", "Struct"))


def _fields(node: ast.ClassDef) -> Iterator[ast.AnnAssign]:
    for statement in node.body:
        if isinstance(statement, ast.AnnAssign):
            text = ast.unparse(statement)
            if "KW_ONLY" in text:
                return
            if not any(word in text for word in ("ClassVar", "init=False", "kw_only=True")):
                yield statement


def _has_default(field: ast.AnnAssign) -> bool:
    match field.value:
        case ast.Call(func=ast.Name(id="field") | ast.Attribute(attr="field"), keywords=keywords):
            return any((keyword.arg or "default").startswith("default") for keyword in keywords)
    return field.value is not None
