"""Whether two additions at one spot mean the same in either order."""

import ast
import enum
import itertools

from vllm_fork.merge.syntax import identity
from vllm_fork.merge.syntax.outline import Item, Kind
from vllm_fork.pysource.nodes import Definition, bound, dotted, evaluated, mentioned, options

_PLAIN_DECORATORS = {
    "abstractmethod", "cache", "cached_property", "classmethod", "contextmanager", "dataclass",
    "final", "lru_cache", "override", "property", "staticmethod",
}  # fmt: skip
_ACTIVE = ast.Call | ast.Await | ast.Yield | ast.YieldFrom | ast.NamedExpr | ast.Starred


class SideEffect(enum.Enum):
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


_DECLARING = {
    SideEffect.NOTHING,
    SideEffect.READS,
    SideEffect.FIELD,
    SideEffect.IMPORTS,
    SideEffect.DECORATES,
}


def is_declaration(item: Item) -> bool:
    """Return whether an item means the same anywhere in its block, given the names it uses."""
    effect = _effect(item)
    return effect is SideEffect.OPTION or (item.kind is not Kind.FUNCTION and effect in _DECLARING)


def rank(item: Item) -> int:
    """Return an item's place in the customary order: imports, values, definitions, other code."""
    if not item.kind.is_block:
        return int(item.core.startswith(b"**"))
    if isinstance(item.node, ast.Import | ast.ImportFrom) or _effect(item) is SideEffect.IMPORTS:
        return 0
    if isinstance(item.node, Definition):
        return 2
    return 3 if _effect(item) is SideEffect.ANYTHING else 1


def order_dependent_pair(
    theirs: list[Item], ours: list[Item], existing: set[str]
) -> tuple[Item, Item] | None:
    """Return an item of each side whose order could matter, or None.

    `existing` holds the names that the block bound before either.
    """
    preparing = _preparations(theirs, ours, existing) | _preparations(ours, theirs, existing)
    for pair in itertools.product(theirs, ours):
        effects = {SideEffect.OPTION if item in preparing else _effect(item) for item in pair}
        if not _commute(*pair, effects, existing):
            return pair
    return None


def _preparations(items: list[Item], others: list[Item], existing: set[str]) -> set[Item]:
    """The statements that only fill in a new variable for an option that is declared with them."""
    declared = [item.node for item in items if item.node and options(item.node)]
    variables = {name for node in declared for name in mentioned(node)} - existing
    if not variables:
        return set()
    preparations, assigned = set(), set()
    for item in items:
        match item.nodes:
            case [ast.Assign(targets=[ast.Name(id=name)], value=value)] if name in variables:
                match value:
                    case ast.Subscript(value=ast.Name(), slice=ast.Constant(value=str(key))):
                        if not any(key.encode() in other.core for other in others):
                            assigned.add(name)
                            preparations.add(item)
            case [ast.Assign(targets=[ast.Subscript(value=ast.Name(id=name))]) as node]:
                if name in assigned and not any(isinstance(n, _ACTIVE) for n in evaluated(node)):
                    preparations.add(item)
    return preparations


def _commute(theirs: Item, ours: Item, effects: set[SideEffect], existing: set[str]) -> bool:
    if not ours.kind.is_block:
        spreads = ours.kind is Kind.DICT and (len(theirs.nodes), len(ours.nodes)) != (2, 2)
        return ours.kind is not Kind.DECORATORS and not spreads
    if identity.is_docstring(theirs) or identity.is_docstring(ours):
        return True
    (a, binds_a), (b, binds_b) = (
        (item.nodes[0], {name for node in item.nodes for name in bound(node)})
        for item in (theirs, ours)
    )
    if binds_a & {*mentioned(b)} or binds_b & {*mentioned(a)}:
        return False
    if effects == {SideEffect.FIELD}:
        return not _fields_collide(a, b)
    if effects == {SideEffect.DECORATES}:  # Routes, validators and registries keep their order.
        return not _decorators(a) & _decorators(b)
    if effects <= _DECLARING or effects == {SideEffect.OPTION}:
        return True
    if (binds_a | binds_b) & existing:
        return False
    if ours.kind is Kind.FUNCTION:
        return _are_unrelated_attributes(a, b) or _are_unrelated_attributes(b, a)
    return SideEffect.NOTHING in effects or effects in (
        {SideEffect.CALLS, SideEffect.IMPORTS},
        {SideEffect.CALLS, SideEffect.DECORATES},
    )


def _are_unrelated_attributes(plain: ast.AST, other: ast.AST) -> bool:
    """Whether both set an attribute of `self`, and neither can see or change what the other does.

    The plain value reads no attribute or element, and tests nothing that the other is given.
    The other may call what is not given `self`.
    """
    plain_value, other_value = _attribute_value(plain), _attribute_value(other)
    if plain_value is None or other_value is None:
        return False
    reads = ast.Attribute | ast.Subscript | ast.comprehension | ast.operator | _ACTIVE
    is_plain = not any(isinstance(part, reads) for part in evaluated(plain_value))
    if not (is_plain or _is_empty_container(plain_value)):
        return False
    is_alias = isinstance(plain_value, ast.Name)
    if not is_alias and {*mentioned(plain_value)} & {*mentioned(other_value)}:
        return False
    parts = list(ast.walk(other_value))
    owners = {part.value for part in parts if isinstance(part, ast.Attribute)}
    for part in parts:
        match part:
            case ast.Await() | ast.Yield() | ast.YieldFrom() | ast.Name(id="super"):
                return False
            case ast.Name(id="self") if part not in owners:
                return False
            case ast.Call(func=function) if "self" in mentioned(function):
                return False
    return True


def _attribute_value(statement: ast.AST) -> ast.expr | None:
    match statement:
        case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
            name = dotted(target)
            return value if len(name) == 2 and name[0] == "self" else None
    return None


def _is_empty_container(value: ast.expr | None) -> bool:
    match value:
        case ast.Call(func=ast.Name(id=name), args=[], keywords=[]):
            return name in ("dict", "frozenset", "list", "set", "tuple")
    return False


def _effect(item: Item) -> SideEffect:
    if identity.is_docstring(item):
        return SideEffect.NOTHING
    match item.nodes:
        case [ast.Import() | ast.ImportFrom() as node]:
            return SideEffect.ANYTHING if node.names[0].name == "*" else SideEffect.IMPORTS
        case [ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() as node]:
            return SideEffect.DECORATES if _decorators(node) else SideEffect.NOTHING
        case [ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=[])]:
            return SideEffect.NOTHING
        case [ast.Try() as node] if _is_optional_import(node):
            return SideEffect.IMPORTS
        case [
            ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value)
        ]:
            return _assignment(item.kind, target, value)
        case [node] if options(node):
            return SideEffect.OPTION
    return SideEffect.ANYTHING


def _is_optional_import(node: ast.Try) -> bool:
    """Whether it only imports, and sets names to constants to say how that went."""

    def is_plain(statement: ast.stmt) -> bool:
        match statement:
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                return names[0].name != "*"
            case ast.Pass() | ast.Assign(targets=[ast.Name()], value=ast.Constant()):
                return True
        return False

    handled = [statement for handler in node.handlers for statement in handler.body]
    return all(map(is_plain, [*node.body, *handled, *node.orelse, *node.finalbody]))


def _assignment(scope: Kind, target: ast.expr, value: ast.expr | None) -> SideEffect:
    match target:
        case ast.Name() if scope is Kind.CLASS:
            return SideEffect.FIELD
        case ast.Name() | ast.Attribute(value=ast.Name(id="self")):
            parts = list(evaluated(value)) if value else []
        case _:
            return SideEffect.ANYTHING
    if _is_empty_container(value):
        return SideEffect.READS
    if any(isinstance(part, _ACTIVE) for part in parts):
        return SideEffect.CALLS if scope is Kind.MODULE else SideEffect.ANYTHING
    return (
        SideEffect.READS
        if any(isinstance(part, ast.Name) for part in parts)
        else SideEffect.NOTHING
    )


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
