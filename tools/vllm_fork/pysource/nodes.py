"""What a syntax node is called, and which names it binds and uses."""

import ast
from collections.abc import Iterator

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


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
    yield node
    later = node.body if isinstance(node, Definition) else []
    for child in ast.iter_child_nodes(node):
        if child not in later and not isinstance(node, ast.Lambda):
            yield from evaluated(child)
