"""Follow a name through imports and re-exports to the place where it is defined."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from vllm_fork.pysource import modules
from vllm_fork.pysource.modules import Modules
from vllm_fork.pysource.nodes import Name, bound, dotted
from vllm_fork.pysource.parsing import parse


@dataclass(frozen=True, order=True)
class Symbol:
    """A name within a module. With no name, it is the module or something outside the tree."""

    module: str
    name: Name = ()

    def __str__(self) -> str:
        return ".".join([self.module, *self.name])

    def child(self, *name: str) -> "Symbol":
        return Symbol(self.module, (*self.name, *name))


@dataclass(frozen=True)
class _Namespace:
    names: dict[str, Symbol | None]
    """What each top-level name imports. None stands for one that the module defines."""
    starred: list[str]


def resolve(tree: Modules, symbol: Symbol, seen: frozenset[Symbol] = frozenset()) -> Symbol | None:
    """Return the definition that a symbol leads to, or None if the name is not bound."""
    if tree.source(symbol.module) is None:
        is_ours = tree.source(symbol.module.partition(".")[0]) is not None
        return None if is_ours else Symbol(str(symbol))
    if not symbol.name:
        return symbol
    first, *rest = symbol.name
    here = Symbol(symbol.module, (first,))
    if here not in seen and (path := tree.path(symbol.module)):
        namespace = _namespace(tree.source(symbol.module) or b"", modules.package_of(path))
        if first in namespace.names:
            target = namespace.names[first]
            return resolve(tree, target.child(*rest), seen | {here}) if target else symbol
        for origin in reversed(namespace.starred):
            resolved = resolve(tree, Symbol(origin, symbol.name), seen | {here})
            if resolved and tree.source(origin) is not None and not first.startswith("_"):
                return resolved
    return resolve(tree, Symbol(f"{symbol.module}.{first}", tuple(rest)), seen)


def resolve_within(tree: Modules, path: str, scope: ast.AST, name: Name) -> Symbol | None:
    """Return what a name leads to inside a definition, which may have imports of its own."""
    imported = imports_in(scope, modules.package_of(path))
    start = imported.get(name[0]) or Symbol(modules.name_of_file(path), name[:1])
    return resolve(tree, start.child(*name[1:]))


def definition(tree: Modules, symbol: Symbol) -> ast.stmt | None:
    """Return the one statement that defines a resolved symbol, or None."""
    scope: ast.AST | None = parse(tree.source(symbol.module) or b"")
    node = None
    for part in symbol.name:
        candidates = _definitions(scope).get(part, []) if scope else []
        if len(candidates) != 1:
            return None
        (node,) = candidates
        scope = node if isinstance(node, ast.ClassDef) else None
    return node


def bases(tree: Modules, symbol: Symbol) -> list[Symbol]:
    """Return the direct bases of a class, as far as they can be resolved."""
    node = definition(tree, symbol)
    written = node.bases if isinstance(node, ast.ClassDef) else []
    names = (dotted(base.value if isinstance(base, ast.Subscript) else base) for base in written)
    return [parent for n in names if n and (parent := resolve(tree, Symbol(symbol.module, n)))]


def lineage(tree: Modules, symbol: Symbol, seen: tuple[Symbol, ...] = ()) -> list[Symbol]:
    """Return a class and its ancestors, each before its own bases."""
    ancestors = [symbol]
    for base in bases(tree, symbol):
        if base not in (*seen, symbol):
            above = lineage(tree, base, (*seen, symbol))
            ancestors = [ancestor for ancestor in ancestors if ancestor not in above] + above
    return ancestors


def member(tree: Modules, classes: list[Symbol], name: str) -> Symbol | None:
    """Return the member of that name in the first of the classes that has one."""
    candidates = (place.child(name) for place in classes if place.name)
    return next((place for place in candidates if definition(tree, place)), None)


@lru_cache(maxsize=16)
def imports_in(scope: ast.AST, package: str) -> dict[str, Symbol]:
    """Return each name that an import at any depth binds, with what it imports."""
    statements = (n for n in ast.walk(scope) if isinstance(n, ast.Import | ast.ImportFrom))
    return dict(pair for node in statements for pair in bound_by_import(node, package))


def bound_by_import(
    node: ast.Import | ast.ImportFrom, package: str
) -> Iterator[tuple[str, Symbol]]:
    """Yield each name that an import statement binds, with what it stands for."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            yield alias.asname or alias.name, Symbol(modules.absolute(node, package), (alias.name,))
        elif alias.asname:
            yield alias.asname, Symbol(alias.name)
        else:
            root = alias.name.partition(".")[0]
            yield root, Symbol(root)


@lru_cache(maxsize=512)
def _namespace(text: bytes, package: str) -> _Namespace:
    """A name that is bound in two different ways counts as the module's own."""
    names: dict[str, Symbol | None] = {}
    starred = []
    for statement, _ in modules.top_level(text):
        bindings: list[tuple[str, Symbol | None]]
        match statement:
            case ast.ImportFrom(names=[ast.alias(name="*")]):
                starred.append(modules.absolute(statement, package))
                continue
            case ast.Import() | ast.ImportFrom():
                bindings = list(bound_by_import(statement, package))
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Attribute(attr=attribute)) if (
                name == attribute and (parts := dotted(statement.value))
            ):
                root = names.get(parts[0])
                bindings = [(name, root.child(*parts[1:]) if root else None)]
            case _:
                bindings = [(name, None) for name in bound(statement)]
        for name, target in bindings:
            names[name] = target if names.get(name, target) == target else None
    return _Namespace(names, starred)


@lru_cache(maxsize=32)
def _definitions(scope: ast.AST) -> dict[str, list[ast.stmt]]:
    """The statements of a module or a class, by the name that each defines."""
    block: Iterable[ast.stmt] = getattr(scope, "body", [])
    if isinstance(scope, ast.Module):
        block = (statement for statement, _ in modules.own_scope(scope.body))
    by_name = defaultdict[str, list[ast.stmt]](list)
    for statement in block:
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                marks = {dotted(decorator)[-1:] for decorator in statement.decorator_list}
                if not marks & {("overload",), ("setter",)}:
                    by_name[statement.name].append(statement)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                by_name[name].append(statement)
    return by_name
