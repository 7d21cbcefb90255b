"""What a change does to the names that other files can use."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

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
    functions: set[str] = field(default_factory=set)
    """A module's functions and variables whose signature or annotation has changed."""
    members: set[str] = field(default_factory=set)
    """Methods and attributes that a class lost, or whose signature or annotation has changed."""
    inherited: set[tuple[str, str]] = field(default_factory=set)
    """Each class and member that matter to an override. An optional parameter more does too."""
    classes: set[str] = field(default_factory=set)
    """Classes that are constructed differently."""
    rebased: set[str] = field(default_factory=set)
    """Those of them that have other bases now."""
    added: set[str] = field(default_factory=set)
    """New names, which break nothing."""

    @property
    def names(self) -> set[str]:
        qualified = {name for _, name in self.imported | self.inherited}
        return qualified | self.functions | self.members | self.classes

    def may_affect(self, words: set[str]) -> bool:
        """Return whether a file with these words can be a user of one of the names."""
        pairs = self.imported | self.inherited
        if any(outer in words and name in words for outer, name in pairs):
            return True
        return not words.isdisjoint(self.functions | self.members | self.classes)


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
        before, after = _offered(file.before), _offered(file.after)
        for (owner, name), (node, source) in before.items():
            new_node, new_source = after.get((owner, name), (None, None))
            if new_source != source:
                was, now = _signature(node), _signature(new_node) if new_node else None
                if now != was:
                    _note(changes, module, owner, name, was, now)
        for owner, name in after.keys() - before.keys():
            changes.added.add(name)
            if name in _CONSTRUCTORS and ("class", owner) in before:
                changes.classes.add(owner)
        was_set, is_set = (set(_SELF_ATTRIBUTE.findall(text)) for text in (file.before, file.after))
        changes.members |= {name.decode() for name in was_set - is_set}
        changes.added |= {name.decode() for name in is_set - was_set}
    return changes


def _note(
    changes: InterfaceChanges,
    module: str,
    owner: str,
    name: str,
    was: _Signature,
    now: _Signature | None,
) -> None:
    is_member, is_special = owner not in ("", "class"), name.startswith("__") and name[-2:] == "__"
    if is_member and not is_special:
        changes.inherited.add((owner, name))
    if now and now.accepts_calls_of(was):
        return
    if is_member and is_special:
        changes.classes.add(owner)
    elif is_member:
        changes.members.add(name)
    elif now is None:
        changes.imported.add((module, name))
    elif owner == "class":
        changes.classes.add(name)
        if now.bases != was.bases:
            changes.rebased.add(name)
    else:
        changes.functions.add(name)


@lru_cache(maxsize=32)
def _offered(text: bytes) -> dict[tuple[str, str], tuple[ast.stmt, list[bytes]]]:
    return dict(_offered_names(text))


def _offered_names(text: bytes) -> Iterator[tuple[tuple[str, str], tuple[ast.stmt, list[bytes]]]]:
    """Each name after its class, with its statement and that statement's lines.

    A class comes after "class", and any other global after "".
    """
    lines = text.splitlines()

    def with_source(node: ast.stmt) -> tuple[ast.stmt, list[bytes]]:
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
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
    parameters = [mark + ast.unparse(part) for mark, group in groups.items() for part in group]
    required = len(args.posonlyargs + args.args) - len(args.defaults) + args.kw_defaults.count(None)
    rest = [*statement.decorator_list, statement.returns, args.vararg, args.kwarg]
    words = [type(statement).__name__, *(ast.unparse(part) if part else "" for part in rest)]
    return _Signature(tuple(parameters), required, " ".join(words))


def _class_signature(node: ast.ClassDef) -> _Signature:
    fields = [member for member in node.body if isinstance(member, ast.AnnAssign)]
    abstract = [
        member.name
        for member in node.body
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)
        and any("abstract" in ast.unparse(mark) for mark in member.decorator_list)
    ]
    heading = map(ast.unparse, [*node.decorator_list, *node.keywords])
    return _Signature(
        tuple(ast.unparse(member.target) for member in fields),
        sum(member.value is None for member in fields),
        " ".join([*heading, *abstract]),
        " ".join(map(ast.unparse, node.bases)),
    )
