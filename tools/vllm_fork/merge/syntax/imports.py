"""Rewrite a patch's imports, to the same effect, so that they keep clear of upstream's."""

import ast
from collections.abc import Iterator

from vllm_fork.merge.note import Note
from vllm_fork.merge.syntax import outline
from vllm_fork.merge.syntax.outline import Item
from vllm_fork.merge.syntax.source import Source
from vllm_fork.pysource import modules
from vllm_fork.pysource.nodes import Definition, name_of

_Import = ast.Import | ast.ImportFrom
_Binding = tuple[bool, str, str]
"""Whether only type checkers see it, the statement's head, and the name with its alias."""


def without_those_both_removed(base: bytes, upstream: bytes, ours: bytes) -> bytes:
    """Return the base without the imports that neither side has kept.

    One stays if the sides disagree on what its name now means: one of them has changed it.
    """
    theirs, mine = _bindings(upstream), _bindings(ours)
    disputed = set(map(_bound_name, theirs ^ mine))
    kept = (
        theirs | mine | {binding for binding in _bindings(base) if _bound_name(binding) in disputed}
    )
    for guarded, item, node in reversed(list(_statements(base))):
        gone = [alias for alias in node.names if _binding(guarded, node, alias) not in kept]
        base = _without(base, item, node, gone)
    return base


def reconcile(base: bytes, upstream: bytes, ours: bytes) -> tuple[bytes, list[Note]]:
    """Return the patch's file with two changes, and a finding for each.

    An import that upstream has added too is left out. A name that the patch adds to a statement
    which upstream has removed gets a statement of its own.
    """
    old, theirs = _bindings(base), _bindings(upstream, leading=True)
    heads = {(guarded, head) for guarded, head, _ in _bindings(upstream)}
    notes = []
    for guarded, item, node in reversed(list(_statements(ours))):
        added = [alias for alias in node.names if _binding(guarded, node, alias) not in old]
        shared = [alias for alias in added if _binding(guarded, node, alias) in theirs]
        if shared:
            ours = _without(ours, item, node, shared)
            notes.append(Note("import", "", "", f"both sides import {_titles(shared)}"))
        elif 0 < len(added) < len(node.names) and (guarded, _head(node)) not in heads:
            line = f"{_head(node)} {', '.join(map(ast.unparse, added))}\n".encode()
            end = item.end + len(item.tail)
            ours = _without(ours[:end] + item.indent + line + ours[end:], item, node, added)
            detail = f"upstream removed `{_head(node)}`; it stays for {_titles(added)}"
            notes.append(Note("import", "", "", detail))
    return ours, notes[::-1]


def _bindings(text: bytes, leading: bool = False) -> set[_Binding]:
    statements = _statements(text, leading)
    return {
        _binding(guarded, node, alias) for guarded, _, node in statements for alias in node.names
    }


def _statements(text: bytes, leading: bool = False) -> Iterator[tuple[bool, Item, _Import]]:
    """The imports of the module and of its `if TYPE_CHECKING`, or those above any definition."""
    for item in outline.module_container(Source(text)).items:
        node = item.nodes[0]
        if leading and isinstance(node, Definition):
            return
        guarded = modules.is_for_typing(node)
        blocks = [hole for hole in item.holes if hole.path[1:] == ("body",)] if guarded else []
        for statement in blocks[0].items if blocks else [item]:
            if len(statement.nodes) == 1 and isinstance(statement.node, _Import):
                yield guarded, statement, statement.node


def _head(node: _Import) -> str:
    return f"{name_of(node)} import" if isinstance(node, ast.ImportFrom) else "import"


def _binding(guarded: bool, node: _Import, alias: ast.alias) -> _Binding:
    return guarded, _head(node), ast.unparse(alias)


def _bound_name(binding: _Binding) -> str:
    return binding[2].rpartition(" as ")[2]


def _titles(aliases: list[ast.alias]) -> str:
    return ", ".join(f"`{name_of(alias)}`" for alias in aliases)


def _is_alone(item: Item) -> bool:
    """Whether a block would be empty without the statement."""
    return any(
        getattr(statement, "body", None) == [item.node] for statement in item.source.module.body
    )


def _without(text: bytes, item: Item, node: _Import, gone: list[ast.alias]) -> bytes:
    """Take some names out of a statement, each with its comma, and its line if it has one."""
    source, names = item.source, node.names
    if len(gone) == len(names):
        return text if _is_alone(item) else text[: item.start] + text[item.end + len(item.tail) :]
    last_kept = max(n for n, alias in enumerate(names) if alias not in gone)
    for position, alias in reversed(list(enumerate(names))):
        if alias not in gone:
            continue
        start, end = source.start(alias), source.end(alias)
        line = source.line_start(start), source.line_end(end)
        if source.text[slice(*line)].partition(b"#")[0].strip(b" \t\n,") == text[start:end]:
            start, end = line
        elif position < last_kept:
            end = source.start(names[position + 1])
        else:
            start = source.end(names[position - 1])
        text = text[:start] + text[end:]
    return text
