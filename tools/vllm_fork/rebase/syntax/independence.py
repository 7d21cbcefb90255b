"""Whether two additions at one spot mean the same in either order."""

import ast
import enum

from vllm_fork.rebase.syntax import identity
from vllm_fork.rebase.syntax.outline import Definition, Item, Kind

_PLAIN_DECORATORS = {
    "abstractmethod", "cache", "cached_property", "classmethod", "contextmanager", "dataclass",
    "final", "lru_cache", "override", "property", "staticmethod",
}  # fmt: skip
_ACTIVE = ast.Call | ast.Await | ast.Yield | ast.YieldFrom | ast.NamedExpr | ast.Starred


class Effect(enum.Enum):
    """What a statement does besides binding its names."""

    NOTHING = enum.auto()
    READS = enum.auto()
    FIELD = enum.auto()
    IMPORTS = enum.auto()
    DECORATES = enum.auto()
    CALLS = enum.auto()
    """Binds the result of a call, at the top of a module."""
    OPTION = enum.auto()
    ANYTHING = enum.auto()


_DECLARING = {Effect.NOTHING, Effect.READS, Effect.FIELD, Effect.IMPORTS, Effect.DECORATES}


def is_declaration(item: Item) -> bool:
    """Whether it means the same wherever in its block it stands, given the names that it uses."""
    effect = _effect(item)
    return effect is Effect.OPTION or (item.kind is not Kind.FUNCTION and effect in _DECLARING)


def rank(item: Item) -> int:
    """The customary order of a container's members."""
    if not item.kind.is_block:
        return int(item.core.startswith(b"**"))
    if isinstance(item.node, ast.Import | ast.ImportFrom):
        return 0
    if isinstance(item.node, Definition):
        return 2
    return 3 if _effect(item) is Effect.ANYTHING else 1


def commute(theirs: Item, ours: Item, existing: set[str]) -> bool:
    """`existing` holds the names that the block bound before either was added."""
    if not ours.kind.is_block:
        spreads = ours.kind is Kind.DICT and (len(theirs.nodes), len(ours.nodes)) != (2, 2)
        return ours.kind is not Kind.DECORATORS and not spreads
    if identity.is_docstring(theirs) or identity.is_docstring(ours):
        return True
    (a, binds_a), (b, binds_b) = (
        (item.nodes[0], {name for node in item.nodes for name in identity.bound(node)})
        for item in (theirs, ours)
    )
    if binds_a & {*identity.mentioned(b)} or binds_b & {*identity.mentioned(a)}:
        return False
    effects = {_effect(theirs), _effect(ours)}
    if effects == {Effect.FIELD}:
        return not _fields_collide(a, b)
    if effects == {Effect.DECORATES}:  # Routes, validators and registries keep their order.
        return not _decorators(a) & _decorators(b)
    if effects <= _DECLARING or effects == {Effect.OPTION}:
        return True
    if ours.kind is Kind.FUNCTION or (binds_a | binds_b) & existing:
        return False
    return Effect.NOTHING in effects or effects in (
        {Effect.CALLS, Effect.IMPORTS},
        {Effect.CALLS, Effect.DECORATES},
    )


def _effect(item: Item) -> Effect:
    if identity.is_docstring(item):
        return Effect.NOTHING
    match item.nodes:
        case [ast.Import() | ast.ImportFrom() as node]:
            return Effect.ANYTHING if node.names[0].name == "*" else Effect.IMPORTS
        case [ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() as node]:
            return Effect.DECORATES if _decorators(node) else Effect.NOTHING
        case [ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=[])]:
            return Effect.NOTHING
        case [
            ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value)
        ]:
            return _assignment(item.kind, target, value)
        case [node] if identity.options(node):
            return Effect.OPTION
    return Effect.ANYTHING


def _assignment(scope: Kind, target: ast.expr, value: ast.expr | None) -> Effect:
    match target:
        case ast.Name() if scope is Kind.CLASS:
            return Effect.FIELD
        case ast.Name() | ast.Attribute(value=ast.Name(id="self")):
            parts = list(identity.evaluated(value)) if value else []
        case _:
            return Effect.ANYTHING
    if any(isinstance(part, _ACTIVE) for part in parts):
        return Effect.CALLS if scope is Kind.MODULE else Effect.ANYTHING
    return Effect.READS if any(isinstance(part, ast.Name) for part in parts) else Effect.NOTHING


def _decorators(node: ast.AST) -> set[str]:
    """Each decorator by its first name, since `router.get` and `router.post` share a table."""
    names = (ast.unparse(getattr(d, "func", d)) for d in getattr(node, "decorator_list", []))
    return {n.partition(".")[0] for n in names if n.rpartition(".")[2] not in _PLAIN_DECORATORS}


def _fields_collide(theirs: ast.AST, ours: ast.AST) -> bool:
    match theirs, ours:
        case ast.AnnAssign(value=ast.expr()), ast.AnnAssign(value=None):
            return True  # A dataclass cannot have a required field after one with a default.
        case ast.Assign(value=ast.Constant(value=a)), ast.Assign(value=ast.Constant(value=b)):
            return a == b and type(a) in (int, str)  # In an enum, ours would become an alias.
    return False
