"""Lines to append to a copy of a file, so that ty answers what it does not check by itself.

ty says which methods override something, but not which class attributes do: a probe declares each
as a method of a class with the same bases.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm_fork.pysource.parsing import parse


@dataclass(frozen=True)
class Member:
    """A method or attribute that a class statement defines."""

    owner: str
    name: str
    line: int
    is_method: bool
    says_override: bool = False


@dataclass
class Probes:
    """What to append to one file, and how to read ty's answers."""

    text: str = ""
    members: dict[int, Member] = field(default_factory=dict)
    """By the line at which ty says whether it overrides anything."""


def for_file(text: bytes) -> Probes:
    """Return the probes for a file that ends in a newline."""
    probes, module = Probes(), parse(text)
    if module is None:
        return probes
    added: list[str] = []
    length = len(text.splitlines())

    def append(line: str) -> int:
        added.append(f"{line}\n")
        return length + len(added)

    has_inner_class = re.search(rb"\n[ \t]+class ", text)
    for node in _statements(module.body) if has_inner_class else module.body:
        if not isinstance(node, ast.ClassDef):
            continue
        members = list(_members(node))
        probes.members |= {member.line: member for member in members if member.is_method}
        attributes = [member for member in members if not member.is_method]
        if attributes and node.bases and node in module.body:
            append(f"class _Probe{node.lineno}({', '.join(map(ast.unparse, node.bases))}):")
            for member in attributes:
                probes.members[append(f"    def {member.name}(self): ...")] = member
    probes.text = "".join(added)
    return probes


def _statements(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    pending = list(block)
    while pending:
        yield (statement := pending.pop())
        pending += [*getattr(statement, "body", ()), *getattr(statement, "orelse", ())]


def _members(node: ast.ClassDef) -> Iterator[Member]:
    for statement in node.body:
        match statement:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                marks = [ast.unparse(mark).rpartition(".")[2] for mark in statement.decorator_list]
                yield Member(node.name, name, statement.lineno, True, "override" in marks)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield Member(node.name, name, statement.lineno, False)
