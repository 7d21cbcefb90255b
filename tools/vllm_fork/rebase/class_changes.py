"""What upstream did to the classes that a patch edits.

A new method can switch a patch off without touching one of its lines.
"""

import ast
from dataclasses import dataclass

from vllm_fork.git import Repository
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import Definition, Name, name_of
from vllm_fork.pysource.parsing import parse
from vllm_fork.rebase.carry import Step
from vllm_fork.series.delta import FileDelta

_HEADER = "(bases or decorators)"
_CHANGED_SHOWN = 3


@dataclass(frozen=True)
class ClassChange:
    """The members of one class that differ in more than comments, docstrings and layout."""

    path: str
    name: str
    added: list[str]
    removed: list[str]
    changed: list[str]


def of(repository: Repository, step: Step) -> list[ClassChange]:
    """Return the changes to a patch's classes, those that have gained members first."""
    changes = []
    for file in step.original.files:
        if not file.is_python:
            continue
        for name in _edited_classes(file):
            old_class = _find(file.before, name)
            successor = _successor(repository, step, file, name)
            if old_class is None or successor is None:
                continue
            path, new_class = successor
            old, new = _members(old_class), _members(new_class)
            if old != new:
                added = [member for member in new if member not in old]
                removed = [member for member in old if member not in new]
                changed = [member for member in new if old.get(member, new[member]) != new[member]]
                changes.append(ClassChange(path, ".".join(name), added, removed, changed))
    return sorted(changes, key=lambda change: not change.added)


def describe(changes: list[ClassChange], around: list[str], told: list[ClassChange]) -> list[str]:
    """Return a patch's lines for review. Only lists of changed members are ever cut short.

    `around` names the changed definitions that hold a hunk, and `told` is what the report has said
    under earlier patches. A class gets a line of its own if it has gained or lost members.
    """
    lines, brief = [], []
    for change in changes:
        others = [m for m in change.changed if f"{change.name}.{m} in {change.path}" not in around]
        changed = ", ".join(others[:_CHANGED_SHOWN])
        if len(others) > _CHANGED_SHOWN:
            changed += f" and {len(others) - _CHANGED_SHOWN} more"
        if change in told:
            brief.append(f"{change.name} (see above)")
        elif change.added or change.removed:
            added = ", ".join(f"`{member}`" for member in change.added)
            clauses = {"added": added, "removed": ", ".join(change.removed), "changed": changed}
            what = "; ".join(f"{verb} {members}" for verb, members in clauses.items() if members)
            lines.append(f"in class {change.name}, upstream {what} ({change.path})")
        elif changed:
            brief.append(f"{change.name} ({changed})")
    classes = [f"{change.name} in {change.path}" for change in changes]
    if definitions := [name for name in around if name not in classes]:
        lines.append(f"upstream also changed {', '.join(definitions)}")
    if brief:
        lines.append(f"upstream changed other members of {', '.join(brief)}")
    return lines


def _edited_classes(file: FileDelta) -> list[Name]:
    removed_lines = [line + 1 for hunk in file.hunks for line in range(*hunk.old_range)]
    names = []
    for text, lines in (file.after, file.added_lines), (file.before, removed_lines):
        for path in walking.walk(text, lines) if lines else ():
            if isinstance(path[-1], ast.ClassDef):
                names.append(tuple(node.name for node in path if isinstance(node, Definition)))
    return list(dict.fromkeys(names))


def _successor(
    repository: Repository, step: Step, file: FileDelta, name: Name
) -> tuple[str, ast.ClassDef] | None:
    """Return the class on the new base: in its old file, or in one that the patch now edits."""
    for path in (file.old_path, *(new.old_path for new in step.files if new.is_python)):
        if new_class := _find(repository.read(step.parent, path) or b"", name):
            return path, new_class
    return None


def _find(text: bytes, name: Name) -> ast.ClassDef | None:
    scope: ast.AST | None = parse(text)
    for part in name:
        definitions = (node for node in _statements(scope) if isinstance(node, Definition))
        scope = next((node for node in definitions if node.name == part), None)
    return scope if isinstance(scope, ast.ClassDef) else None


def _statements(scope: ast.AST | None) -> list[ast.stmt]:
    """Return the statements of a scope, with those under an `if`, `try` or `with` in its place."""
    statements: list[ast.stmt] = []
    for node in ast.iter_child_nodes(scope) if scope else ():
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            statements += _statements(node)
        elif isinstance(node, ast.stmt):
            statements.append(node)
    return statements


def _members(node: ast.ClassDef) -> dict[str, list[object]]:
    """Return the code of each member. A property or an overloaded method has several parts."""
    members = {_HEADER: _code([*node.bases, *node.keywords, *node.decorator_list])}
    for statement in _statements(node):
        if isinstance(statement, Definition | ast.Assign | ast.AnnAssign):
            members.setdefault(str(name_of(statement)), []).extend(_code([statement]))
    return members


def _code(nodes: list[ast.AST]) -> list[object]:
    """Return syntax trees as a flat list that has no positions and no docstrings."""
    flat: list[object] = []
    pending: list[object] = [nodes]
    while pending:
        value = pending.pop()
        if isinstance(value, ast.AST):
            flat.append(type(value))
            pending += [child for _, child in ast.iter_fields(value)]
        elif isinstance(value, list):
            children = [child for child in value if not _is_docstring(child)]
            flat.append(len(children))
            pending += children
        else:
            flat.append(repr(value))
    return flat


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
