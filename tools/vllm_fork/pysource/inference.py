"""What an expression refers to, where an import, an annotation or one assignment says so."""

import ast
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache

from vllm_fork.pysource import modules, symbols
from vllm_fork.pysource.modules import Modules
from vllm_fork.pysource.nodes import Function, Name, dotted, evaluated
from vllm_fork.pysource.symbols import Symbol

_MOST_STEPS = 8


@dataclass(frozen=True)
class Value:
    symbol: Symbol
    is_bound: bool = False
    """Whether it is an instance of the class `symbol`, or the method `symbol` of an instance."""


@dataclass(frozen=True)
class Context:
    """A place in a file."""

    tree: Modules
    path: str
    around: tuple[ast.AST, ...]
    steps: int = 0

    def value_of(self, node: ast.AST | None) -> Value | None:
        """Return what an expression here refers to, or None if that is not plain to see."""
        if self.steps > _MOST_STEPS:
            return None
        match node:
            case ast.Name(id=name):
                return self._name(name)
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=name):
                above = symbols.lineage(self.tree, self._class)[1:]
                member = symbols.member(self.tree, above, name)
                return Value(member, True) if member else None
            case ast.Attribute(value=value, attr=name):
                owner = self.value_of(value)
                return self._attribute(owner, name) if owner else None
            case ast.Subscript(value=value):  # A generic class, or a kernel with its grid.
                generic = self.value_of(value)
                return None if generic is None or generic.is_bound else generic
            case ast.Call(func=function):
                callee = self.value_of(function)
                return self._result(callee) if callee else None
            case ast.Await(value=value):
                return self.value_of(value)
        return None

    @property
    def _class(self) -> Symbol:
        names = tuple(node.name for node in self.around if isinstance(node, ast.ClassDef))
        return Symbol(modules.name_of_file(self.path), names)

    def _name(self, name: str) -> Value | None:
        if name in ("self", "cls") and self._class.name:
            return Value(self._class, name == "self")
        functions = [node for node in self.around if isinstance(node, Function)]
        for function in reversed(functions):
            if bindings := _assignments(function).get((name,)):
                return self._assigned(bindings)
        scope = functions[0] if functions else ast.Pass()
        symbol = symbols.resolve_within(self.tree, self.path, scope, (name,))
        return self._defined(symbol, False) if symbol else None

    def _attribute(self, owner: Value, name: str) -> Value | None:
        if not owner.symbol.name:
            member = symbols.resolve(self.tree, owner.symbol.child(name))
            return self._defined(member, False) if member else None
        if name == "__class__":
            return Value(owner.symbol)
        lineage = symbols.lineage(self.tree, owner.symbol)
        if member := symbols.member(self.tree, lineage, name):
            return self._defined(member, owner.is_bound)
        for ancestor in lineage:
            node = symbols.definition(self.tree, ancestor.child("__init__"))
            if isinstance(node, Function) and (set_by := _assignments(node).get(("self", name))):
                return self._inside(ancestor.child("__init__"))._assigned(set_by)
        return None

    def _defined(self, symbol: Symbol, is_bound: bool) -> Value:
        node = symbols.definition(self.tree, symbol)
        if isinstance(node, ast.Assign | ast.AnnAssign):
            return self._inside(symbol)._assigned([node]) or Value(symbol)
        return Value(symbol, is_bound and isinstance(node, Function))

    def _assigned(self, bindings: list[ast.AST]) -> Value | None:
        onward = replace(self, steps=self.steps + 1)
        match bindings:
            case [ast.arg(annotation=annotation) | ast.AnnAssign(annotation=annotation), *_]:
                return onward._instance(annotation)
            case [ast.Assign(value=value)]:
                return onward.value_of(value)
        return None

    def _instance(self, annotation: ast.expr | None) -> Value | None:
        match annotation:
            case ast.BinOp(left=inner, right=ast.Constant(value=None)):
                return self._instance(inner)
            case ast.Constant(value=str(name)) if name.isidentifier():
                return self._instance(ast.Name(name))
        annotated = self.value_of(annotation) if annotation and dotted(annotation) else None
        is_class = annotated and isinstance(
            symbols.definition(self.tree, annotated.symbol), ast.ClassDef
        )
        return Value(annotated.symbol, True) if annotated and is_class else None

    def _result(self, callee: Value) -> Value | None:
        node = symbols.definition(self.tree, callee.symbol)
        if isinstance(node, ast.ClassDef):
            return None if callee.is_bound else Value(callee.symbol, True)
        if not isinstance(node, Function):
            is_record = isinstance(node, ast.Assign) and not callee.is_bound
            return Value(callee.symbol, True) if is_record else None
        inside = self._inside(callee.symbol)
        if node.returns:
            return inside._instance(node.returns)
        return (
            inside.value_of(node.body[-1].value) if isinstance(node.body[-1], ast.Return) else None
        )

    def _inside(self, symbol: Symbol) -> "Context":
        levels = (Symbol(symbol.module, symbol.name[: n + 1]) for n in range(len(symbol.name)))
        around = tuple(filter(None, (symbols.definition(self.tree, level) for level in levels)))
        return Context(self.tree, self.tree.path(symbol.module) or "", around, self.steps + 1)


@lru_cache(maxsize=64)
def _assignments(function: Function) -> dict[Name, list[ast.AST]]:
    """What sets each parameter, variable and attribute in a function."""
    bindings: dict[Name, list[ast.AST]] = defaultdict(list)
    for parameter in ast.iter_child_nodes(function.args):
        if isinstance(parameter, ast.arg):
            bindings[parameter.arg,].append(parameter)
    statements: dict[ast.AST, ast.AST] = {}
    for node in (node for statement in function.body for node in evaluated(statement)):
        match node:
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                statements[target] = node
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                bindings[dotted(node)].append(statements.get(node, node))
    return bindings
