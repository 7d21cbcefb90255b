"""The one scanner of what a file imports."""

import ast
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from vllm_fork.pysource import modules, symbols, walking
from vllm_fork.pysource.nodes import dotted
from vllm_fork.pysource.symbols import Symbol

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}


@dataclass(frozen=True)
class Import:
    """An imported name, an attribute that is read from one, or a call of `import_module`."""

    symbol: Symbol
    """As it is written, and not resolved."""
    line: int
    is_for_typing: bool
    is_optional: bool
    """Whether the code asks first, or expects it to fail."""
    is_statement: bool = False
    is_attribute: bool = False
    alias: str | None = None

    def __str__(self) -> str:
        return str(self.symbol)

    @property
    def module(self) -> str:
        return ".".join([self.symbol.module, *self.symbol.name[:-1]])

    @property
    def name(self) -> str | None:
        """What it takes from the module, unless it is the module itself."""
        return self.symbol.name[-1] if self.symbol.name else None


def scan(path: str, text: bytes, lines: Sequence[int] | None = None) -> Iterator[Import]:
    """Yield the imports on some lines of a file, or with None on all."""
    package = modules.package_of(path)
    bound: dict[str, Symbol] = {}
    for statement, _ in modules.top_level(text):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            bound.update(symbols.bound_by_import(statement, package))
    for lineage in walking.walk(text, lines):
        match lineage[-2:]:
            case _, (ast.Import() | ast.ImportFrom() as statement):
                bound.update(symbols.bound_by_import(statement, package))
            case ((ast.Import() | ast.ImportFrom() as statement), (ast.alias() as alias)):
                symbol = Symbol(alias.name)
                if isinstance(statement, ast.ImportFrom):
                    taken = () if alias.name == "*" else (alias.name,)
                    symbol = Symbol(modules.absolute(statement, package), taken)
                guards = _guards(lineage)
                yield Import(symbol, alias.lineno, *guards, is_statement=True, alias=alias.asname)
            case _, (ast.Attribute(ctx=ast.Load()) as attribute):
                if (name := dotted(attribute)) and name[0] in bound:
                    symbol = bound[name[0]].child(*name[1:])
                    yield Import(symbol, attribute.lineno, *_guards(lineage), is_attribute=True)
            case _, (ast.Call(args=[ast.Constant(value=str(module)), *_]) as call):
                if _calls(call, "import_module") and module.isprintable():
                    yield Import(Symbol(module), call.lineno, *_guards(lineage))


def needed(path: str, text: bytes) -> list[str]:
    """Return the dotted names that a file imports and cannot run without."""
    if not path.endswith(".py"):
        return []
    return [
        str(use)
        for use in scan(path, text)
        if not (use.is_attribute or use.is_optional or use.is_for_typing)
    ]


@lru_cache(maxsize=512)
def used_symbols(path: str, text: bytes) -> frozenset[Symbol]:
    """Return all that a file takes from other modules."""
    return frozenset(use.symbol for use in scan(path, text))


def _guards(lineage: Sequence[ast.AST]) -> tuple[bool, bool]:
    """Whether a node is there for type checkers alone, and whether it may fail."""
    is_for_typing = is_optional = False
    for outer, inner in itertools.pairwise(lineage):
        match outer:
            case ast.If(test=test, body=body) if inner in body:
                is_for_typing |= modules.is_for_typing(outer)
                is_optional |= _finds_a_module(test)
            case ast.Try(body=body, handlers=handlers) if inner in body:
                caught = (handler.type for handler in handlers if handler.type)
                is_optional |= any(map(_names_import_error, caught))
            case ast.With(items=items):
                managers = (item.context_expr for item in items)
                suppressing = (manager for manager in managers if _calls(manager, "suppress"))
                is_optional |= any(map(_names_import_error, suppressing))
    return is_for_typing, is_optional


def _finds_a_module(test: ast.expr) -> bool:
    match test:
        case ast.Compare(left=left, ops=[ast.IsNot()], comparators=[ast.Constant(value=None)]):
            return _calls(left, "find_spec")
    return _calls(test, "find_spec")


def _calls(node: ast.AST, function: str) -> bool:
    return isinstance(node, ast.Call) and dotted(node.func)[-1:] == (function,)


def _names_import_error(expression: ast.expr) -> bool:
    names = (node.id for node in ast.walk(expression) if isinstance(node, ast.Name))
    return not _IMPORT_ERRORS.isdisjoint(names)
