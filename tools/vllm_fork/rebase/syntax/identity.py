"""What an item is called, and which names it takes."""

import ast
from collections.abc import Iterator

from vllm_fork.git import decode
from vllm_fork.rebase.syntax.outline import Definition, Item, Kind


def keys(items: list[Item]) -> list[str | None]:
    """For each item, the name that it keeps through any edit, if it has one."""
    found: list[str | None] = []
    for item in items:
        owner = found[-1] if found else "the block"
        found.append(f"the docstring of {owner}" if is_docstring(item) and owner else key(item))
    return found


def key(item: Item) -> str | None:
    if item.kind is Kind.DICT:
        return ast.unparse(item.nodes[0]) if len(item.nodes) == 2 else None
    if item.kind is Kind.DECORATORS and item.node:
        return ast.unparse(getattr(item.node, "func", item.node))
    return name_of(item.node) if item.node else None


def name_of(node: ast.AST) -> str | None:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
            return ast.unparse(target)
        case ast.keyword(arg=name) | ast.arg(arg=name):
            return name
        case ast.alias():
            return node.asname or node.name
        case ast.ImportFrom():
            return f"from {'.' * node.level}{node.module or ''}"
        case ast.Import():
            return ast.unparse(node)
        case ast.Expr(value=ast.Call(args=[ast.Constant(value=str(first)), *_]) as call):
            return f"{ast.unparse(call.func)}({first!r})"
        case ast.Call(args=[ast.Constant(value=str(first)), *_]):
            return f"{ast.unparse(node.func)}({first!r})"
    return None


def title(item: Item) -> str:
    line = decode(item.core).strip().partition("\n")[0]
    return f"`{key(item) or (line if len(line) <= 50 else line[:49] + '…')}`"


def claims(item: Item) -> set[str]:
    """What two items of one container must not share."""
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


def is_positional(item: Item, container: list[Item]) -> bool:
    if item.kind is Kind.PARAMETERS:
        earlier = container[: container.index(item)]
        return not item.core.startswith(b"**") and not any(e.core[:1] == b"*" for e in earlier)
    return item.kind is Kind.TUPLE or (
        item.kind is Kind.ARGUMENTS and not isinstance(item.node, ast.keyword)
    )


def options(node: ast.AST) -> list[str]:
    """The command-line options that an `add_argument` statement declares."""
    match node:
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="add_argument"), args=args)):
            given = [str(getattr(arg, "value", "")) for arg in args]
            return given if all(option.startswith("-") for option in given) else []
    return []


def bound(statement: ast.AST) -> Iterator[str]:
    for node in evaluated(statement):
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                yield node.id
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                yield f".{node.attr}"
            case ast.alias() | ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield str(name_of(node))


def mentioned(statement: ast.AST) -> Iterator[str]:
    for node in evaluated(statement):
        if isinstance(node, ast.Name | ast.Attribute):
            yield node.id if isinstance(node, ast.Name) else f".{node.attr}"


def evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a statement that run in its own scope, when it does."""
    yield node
    later = node.body if isinstance(node, Definition) else []
    for child in ast.iter_child_nodes(node):
        if child not in later and not isinstance(node, ast.Lambda):
            yield from evaluated(child)
