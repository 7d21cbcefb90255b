"""What a change does to the names that other files can use."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from vllm_fork.pysource import modules
from vllm_fork.pysource.nodes import bound
from vllm_fork.series.delta import FileDelta

_CONSTRUCTORS = ("__init__", "__new__")
_SELF_ATTRIBUTE = re.compile(rb"\bself\.(\w+) *(?::[^=\n]+)?=(?!=)")


@dataclass(frozen=True)
class _Signature:
    """How a function or class is called."""

    parameters: tuple[str, ...] = ()
    required: int = 0
    rest: str = ""
    """The decorators, and the return type or the abstract methods."""
    bases: str = ""

    def accepts_calls_of(self, old: "_Signature") -> bool:
        return replace(self, parameters=self.parameters[: len(old.parameters)]) == old


@dataclass
class InterfaceChanges:
    """Names whose users may break, by how they are used."""

    imported: set[tuple[str, str]] = field(default_factory=set)
    """Names that a module lost, each after the last part of that module's name."""
    members: set[str] = field(default_factory=set)
    """Methods and attributes that a class lost."""
    functions: set[str] = field(default_factory=set)
    classes: set[str] = field(default_factory=set)
    rebased: set[str] = field(default_factory=set)
    """Those classes that have other bases now."""
    overridden: set[str] = field(default_factory=set)
    """Methods that only gained optional parameters, which callers do not notice."""

    @property
    def names(self) -> set[str]:
        lost = {name for _, name in self.imported}
        return lost | self.members | self.functions | self.classes | self.overridden


def compare(files: Iterable[FileDelta]) -> InterfaceChanges:
    """Return what some changed files no longer offer as they did."""
    changes = InterfaceChanges()
    for file in files:
        if not (file.old and file.old_path.endswith((".py", ".pyi"))):
            continue
        module = modules.name_of_file(file.old_path.removesuffix("i")).rpartition(".")[2]
        if not file.new or file.path != file.old_path:
            changes.imported.add((module, module))
            continue
        before, after = (dict(_offered(text)) for text in (file.before, file.after))
        for (owner, name), (node, source) in before.items():
            new_node, new_source = after.get((owner, name), (None, None))
            if new_source != source:
                was, now = _signature(node), new_node and _signature(new_node)
                if now != was:
                    _note(changes, module, owner, name, was, now)
        for owner, name in after.keys() - before.keys():
            if name in _CONSTRUCTORS and ("class", owner) in before:
                changes.classes.add(owner)
        was_set, is_set = (set(_SELF_ATTRIBUTE.findall(text)) for text in (file.before, file.after))
        changes.members |= {name.decode() for name in was_set - is_set}
    return changes


def _note(
    changes: InterfaceChanges,
    module: str,
    owner: str,
    name: str,
    was: _Signature,
    now: _Signature | None,
) -> None:
    is_member = owner not in ("", "class")
    if now and now.accepts_calls_of(was):
        if is_member and name not in _CONSTRUCTORS:
            changes.overridden.add(name)
    elif is_member and name.startswith("__") and name.endswith("__"):
        changes.classes.add(owner)
    elif now and owner == "class":
        changes.classes.add(name)
        if now.bases != was.bases:
            changes.rebased.add(name)
    elif now:
        changes.functions.add(name)
    elif is_member:
        changes.members.add(name)
    else:
        changes.imported.add((module, name))


def _offered(text: bytes) -> Iterator[tuple[tuple[str, str], tuple[ast.stmt, list[bytes]]]]:
    """Each name after its class, with its statement and that statement's lines.

    A class comes after "class", and any other global after "".
    """
    lines = text.splitlines()

    def with_source(node: ast.stmt) -> tuple[ast.stmt, list[bytes]]:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        return node, lines[first - 1 : node.end_lineno]

    for statement, _ in modules.top_level(text):
        if isinstance(statement, ast.ClassDef):
            yield ("class", statement.name), with_source(statement)
            for member in statement.body:
                for name in _bound(member):
                    yield (statement.name, name), with_source(member)
        else:
            for name in _bound(statement):
                yield ("", name), with_source(statement)


def _bound(statement: ast.stmt) -> list[str]:
    """As `bound`, without a walk through each value and signature."""
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return [name]
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return [name]
    return [name for name in bound(statement) if name.isidentifier()]


def _signature(statement: ast.stmt) -> _Signature:
    if isinstance(statement, ast.ClassDef):
        return _class_signature(statement)
    if isinstance(statement, ast.AnnAssign):
        return _Signature(rest=ast.unparse(statement.annotation))
    if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return _Signature()
    args = statement.args
    groups = {"/": args.posonlyargs, "": args.args, "*": args.kwonlyargs}
    parameters = [mark + ast.unparse(each) for mark, group in groups.items() for each in group]
    required = len(args.posonlyargs + args.args) - len(args.defaults) + args.kw_defaults.count(None)
    rest = [*statement.decorator_list, statement.returns, args.vararg, args.kwarg]
    words = [type(statement).__name__, *(ast.unparse(each) if each else "" for each in rest)]
    return _Signature(tuple(parameters), required, " ".join(words))


def _class_signature(node: ast.ClassDef) -> _Signature:
    fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
    abstract = [
        each.name
        for each in node.body
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)
        and any("abstract" in ast.unparse(mark) for mark in each.decorator_list)
    ]
    heading = map(ast.unparse, [*node.decorator_list, *node.keywords])
    return _Signature(
        tuple(ast.unparse(each.target) for each in fields),
        sum(each.value is None for each in fields),
        " ".join([*heading, *abstract]),
        " ".join(map(ast.unparse, node.bases)),
    )
