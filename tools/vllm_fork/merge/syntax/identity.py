"""What an item is called, and which names it takes."""

import ast

from vllm_fork.merge.syntax.outline import Item, Kind
from vllm_fork.pysource.nodes import bound, name_of, options
from vllm_fork.text import decode


def keys(items: list[Item]) -> list[str | None]:
    """Return for each item the name that it keeps through any edit, if it has one."""
    identities: list[str | None] = []
    for item in items:
        owner = identities[-1] if identities else "the block"
        identities.append(
            f"the docstring of {owner}" if is_docstring(item) and owner else key(item)
        )
    return identities


def key(item: Item) -> str | None:
    """Return the name that an item keeps through any edit, if it has one."""
    if item.kind is Kind.DICT:
        return ast.unparse(item.nodes[0]) if len(item.nodes) == 2 else None
    if item.kind is Kind.DECORATORS and item.node:
        return ast.unparse(getattr(item.node, "func", item.node))
    return name_of(item.node) if item.node else None


def title(item: Item) -> str:
    """Return how a message refers to an item."""
    line = decode(item.core).strip().partition("\n")[0]
    return f"`{key(item) or (line if len(line) <= 50 else line[:49] + '…')}`"


def claims(item: Item) -> set[str]:
    """Return the names that an item takes, which no other in its container may share."""
    if item.kind.is_block:
        taken = {name for node in item.nodes for name in (*bound(node), *options(node))}
    else:
        taken = set(filter(None, [key(item)]))
    return taken or {", ".join(map(ast.unparse, item.nodes)) or decode(item.core)}


def is_docstring(item: Item) -> bool:
    match item.nodes:
        case [ast.Expr(value=ast.Constant(value=str()))]:
            return True
    return False


def is_import(item: Item) -> bool:
    return len(item.nodes) == 1 and isinstance(item.node, ast.Import | ast.ImportFrom)


def is_positional(item: Item, container: list[Item]) -> bool:
    if item.kind is Kind.PARAMETERS:
        earlier = container[: container.index(item)]
        return not item.core.startswith(b"**") and not any(e.core[:1] == b"*" for e in earlier)
    return item.kind is Kind.TUPLE or (
        item.kind is Kind.ARGUMENTS and not isinstance(item.node, ast.keyword)
    )
