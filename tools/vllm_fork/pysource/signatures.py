"""The names of the positions in a call, a record or a list."""

import ast
from collections.abc import Iterator

from vllm_fork.pysource import symbols
from vllm_fork.pysource.modules import Modules
from vllm_fork.pysource.nodes import Function, dotted
from vllm_fork.pysource.symbols import Symbol


def positional(tree: Modules, symbol: Symbol, is_bound: bool) -> list[str]:
    """Return what a call's positional arguments fill, in order. Empty if that is not known."""
    node = symbols.definition(tree, symbol)
    if isinstance(node, Function):
        marks = {dotted(decorator) for decorator in node.decorator_list}
        skips_one = ("classmethod",) in marks or (is_bound and ("staticmethod",) not in marks)
        return [parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args)][
            skips_one:
        ]
    if not isinstance(node, ast.ClassDef):
        return _declared_by_call(node)
    lineage = symbols.lineage(tree, symbol)
    if is_bound:
        called = symbols.member(tree, lineage, "__call__") or symbols.member(
            tree, lineage, "forward"
        )
        return positional(tree, called, True) if called else []
    for parameter in lineage:
        if constructor := symbols.member(tree, [parameter], "__init__"):
            return positional(tree, constructor, True)
        owner = symbols.definition(tree, parameter)
        if isinstance(owner, ast.ClassDef) and owner.decorator_list and any(_own_fields(owner)):
            break  # A dataclass has a constructor of its own.
    return fields(tree, symbol)


def fields(tree: Modules, symbol: Symbol) -> list[str]:
    """Return the fields that a record's constructor takes by position, inherited ones first."""
    classes = (
        symbols.definition(tree, ancestor) for ancestor in reversed(symbols.lineage(tree, symbol))
    )
    names = (name for c in classes if isinstance(c, ast.ClassDef) for name in _own_fields(c))
    return list(dict.fromkeys(names))


def elements(tree: Modules, symbol: Symbol) -> list[str]:
    """Return what each index stands for in a named tuple, or in a list that is written out."""
    match symbols.definition(tree, symbol):
        case ast.ClassDef() as node if is_named_tuple(node):
            return list(_own_fields(node))
        case (ast.Assign(value=value) | ast.AnnAssign(value=value)) as node:
            members = value.elts if isinstance(value, ast.List | ast.Tuple) else []
            return [ast.unparse(member)[:50] for member in members] or _declared_by_call(node)
    return []


def is_named_tuple(node: ast.ClassDef) -> bool:
    return any(dotted(base)[-1:] == ("NamedTuple",) for base in node.bases)


def _declared_by_call(node: ast.stmt | None) -> list[str]:
    """The fields of `Name = namedtuple("Name", …)`."""
    match getattr(node, "value", None):
        case ast.Call(func=function, args=[_, listed]) if dotted(function)[-1:] == ("namedtuple",):
            texts = (part.value for part in ast.walk(listed) if isinstance(part, ast.Constant))
            return " ".join(map(str, texts)).replace(",", " ").split()
    return []


def _own_fields(node: ast.ClassDef) -> Iterator[str]:
    if any(
        "kw_only=True" in ast.unparse(heading) for heading in (*node.decorator_list, *node.keywords)
    ):
        return
    for statement in node.body:
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            text = ast.unparse(statement)
            if "KW_ONLY" in text:
                return
            if not any(word in text for word in ("ClassVar", "init=False", "kw_only=True")):
                yield statement.target.id
