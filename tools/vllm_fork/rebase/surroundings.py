"""What upstream did around a patch: to the classes that it edits, and the functions.

A new method can switch a patch off without touching one of its lines. Only upstream's own two trees
are compared, so that nothing which another patch did is put down to upstream.
"""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from vllm_fork.git import Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import Definition, Name, name_of
from vllm_fork.pysource.parsing import parse
from vllm_fork.rebase.picking import Pick
from vllm_fork.series.delta import FileDelta

_HEADER = "(bases or decorators)"
_MEMBER = Definition | ast.Assign | ast.AnnAssign

_Member = tuple[list[bytes], list[ast.AST]]
"""Its lines and its nodes. A property or an overloaded method has several."""
_Members = dict[str, _Member]


@dataclass(frozen=True)
class ClassChange:
    """The members of one class that differ in more than comments, docstrings and layout."""

    path: str
    name: str
    added: list[str]
    removed: list[str]
    changed: list[str]


@dataclass(frozen=True)
class ChangedDefinition:
    """A function, class or table that holds a hunk, and whose text upstream has changed."""

    old_path: str
    path: str
    name: str
    old_lines: tuple[int, int]
    """The start and stop in upstream's old file, counted from 0."""

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


@dataclass(frozen=True)
class Surroundings:
    classes: list[ClassChange] = field(default_factory=list)
    """Those that have gained members come first."""
    definitions: list[ChangedDefinition] = field(default_factory=list)


def of(pick: Pick, target: Pin) -> Surroundings:
    """Return what upstream did around a patch on the way to `target`."""
    original, attempt = pick.original, pick.attempt or pick
    paths = [file.old_path for file in attempt.files if file.is_python]
    paths += [conflict.unmerged.path for conflict in attempt.conflicts]
    return compare(original.repository, original.files, original.pin.commit, target.commit, paths)


def compare(
    repository: Repository, files: Sequence[FileDelta], old: str, new: str, new_paths: Sequence[str]
) -> Surroundings:
    """Compare two commits of upstream's. Code that left its file is looked for in `new_paths`."""
    classes, definitions = [], []
    for file in files if old != new else ():
        before = repository.read(old, file.old_path)
        if not file.is_python or before in (None, repository.read(new, file.old_path)):
            continue
        edited, holders = _edited_classes(file), _holders(file)
        for name in dict.fromkeys([*edited, *holders]):
            was = _find(before or b"", name)
            successor = was and next(
                _successors(repository, new, [file.old_path, *new_paths], name), None
            )
            if not (was and successor):
                continue
            path, after, now = successor
            if _text(before or b"", was) == _text(after, now):
                continue
            title = ".".join(name)
            if name in holders:
                lines = was.lineno - 1, was.end_lineno or was.lineno
                definitions.append(ChangedDefinition(file.old_path, path, title, lines))
            if isinstance(was, ast.ClassDef) and isinstance(now, ast.ClassDef):
                classes += _class_change(
                    path, title, _members(before or b"", was), _members(after, now)
                )
    return Surroundings(sorted(classes, key=lambda change: not change.added), definitions)


def _class_change(path: str, name: str, old: _Members, new: _Members) -> list[ClassChange]:
    added = [member for member in new if member not in old]
    removed = [member for member in old if member not in new]
    changed = [member for member in new if member in old and _differ(old[member], new[member])]
    return [ClassChange(path, name, added, removed, changed)] if added or removed or changed else []


def _edited_classes(file: FileDelta) -> list[Name]:
    removed_lines = [line + 1 for hunk in file.hunks for line in range(*hunk.old_range)]
    names = []
    for text, lines in (file.after, file.added_lines), (file.before, removed_lines):
        for path in walking.walk(text, lines) if lines else ():
            if isinstance(path[-1], ast.ClassDef):
                names.append(tuple(node.name for node in path if isinstance(node, Definition)))
    return list(dict.fromkeys(names))


def _holders(file: FileDelta) -> dict[Name, None]:
    """The innermost definition around each hunk."""
    around = (walking.definitions_at(file.after, hunk.new_start) for hunk in file.hunks)
    return {tuple(str(name_of(node)) for node in nodes): None for nodes in around if nodes}


def _successors(
    repository: Repository, commit: str, paths: Sequence[str], name: Name
) -> Iterator[tuple[str, bytes, ast.stmt]]:
    for path in paths:
        text = _read(repository, commit, path)
        if node := _find(text, name):
            yield path, text, node


@lru_cache(maxsize=4)
def _read(repository: Repository, commit: str, path: str) -> bytes:
    return repository.read(commit, path) or b""


def _find(text: bytes, name: Name) -> ast.stmt | None:
    scope: ast.AST | None = parse(text)
    for part in name:
        scope = _named(scope).get(part) if scope else None
    return scope if isinstance(scope, ast.stmt) else None


@lru_cache(maxsize=16)
def _named(scope: ast.AST) -> dict[str, ast.stmt]:
    """The first definition or assignment of each name."""
    statements = reversed(_statements(scope))
    return {str(name_of(node)): node for node in statements if isinstance(node, _MEMBER)}


def _text(text: bytes, node: ast.stmt) -> list[bytes]:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return _lines(text)[first - 1 : node.end_lineno]


@lru_cache(maxsize=4)
def _lines(text: bytes) -> list[bytes]:
    return text.splitlines()


def _statements(scope: ast.AST | None) -> list[ast.stmt]:
    """Return the statements of a scope, with those under an `if`, `try` or `with` in its place."""
    statements: list[ast.stmt] = []
    for node in ast.iter_child_nodes(scope) if scope else ():
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            statements += _statements(node)
        elif isinstance(node, ast.stmt):
            statements.append(node)
    return statements


def _members(text: bytes, node: ast.ClassDef) -> _Members:
    members: _Members = {_HEADER: ([], [*node.bases, *node.keywords, *node.decorator_list])}
    for statement in _statements(node):
        if isinstance(statement, _MEMBER):
            lines, nodes = members.setdefault(str(name_of(statement)), ([], []))
            lines += _text(text, statement)
            nodes.append(statement)
    return members


def _differ(old: _Member, new: _Member) -> bool:
    return not (old[0] and old[0] == new[0]) and _code(old[1]) != _code(new[1])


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
