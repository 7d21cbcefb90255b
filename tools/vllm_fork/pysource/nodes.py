"""What a syntax node is called, and which names it binds and uses."""

import ast
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Name = tuple[str, ...]
"""A dotted name: a definition's comes after those of the classes around it."""


def dotted(node: ast.AST) -> Name:
    """Return the parts of `a.b.c`, or nothing for any other expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return (node.id, *reversed(parts)) if isinstance(node, ast.Name) else ()


def name_of(node: ast.AST) -> str | None:
    """Return the name that identifies a node among its siblings, if it has one."""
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


def options(node: ast.AST) -> list[str]:
    """Return the command-line options that an `add_argument` statement declares."""
    match node:
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="add_argument"), args=args)):
            given = [str(getattr(arg, "value", "")) for arg in args]
            return given if all(option.startswith("-") for option in given) else []
    return []


def bound(statement: ast.AST) -> Iterator[str]:
    """Yield the names, and the attributes as `.name`, that a statement binds."""
    for node in evaluated(statement):
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                yield node.id
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                yield f".{node.attr}"
            case ast.alias() | ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield str(name_of(node))


def mentioned(statement: ast.AST) -> Iterator[str]:
    """Yield the names, and the attributes as `.name`, that a statement binds or reads."""
    for node in evaluated(statement):
        if isinstance(node, ast.Name | ast.Attribute):
            yield node.id if isinstance(node, ast.Name) else f".{node.attr}"


def evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of a statement that run in its own scope when it does."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, ast.Lambda):
            later = set(node.body) if isinstance(node, Definition) else set()
            pending += reversed([c for c in ast.iter_child_nodes(node) if c not in later])


def is_unordered(parent: ast.AST | None) -> bool:
    """Return whether the order of a list or tuple means nothing directly under this node."""
    match parent:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name in ("__all__", "__slots__")
        case ast.Call(func=ast.Name(id=name)):
            return name in ("frozenset", "isinstance", "issubclass", "set")
        case ast.Compare(ops=[ast.In() | ast.NotIn()]) | ast.keyword(arg="choices"):
            return True
    return False
