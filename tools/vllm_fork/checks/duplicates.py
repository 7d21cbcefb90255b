"""Keys, elements, options and definitions that a patch adds and upstream now has as well."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator

from vllm_fork.checks.change import Change
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import Definition, name_of, options
from vllm_fork.series.delta import FileDelta

MODULE = "module"
"""The rule for a module and a package of one name. The others are key, element, name and option."""

_REDEFINING = ("overload", "setter", "deleter", "register")

_Member = tuple[str, str]
"""Its rule and its code."""


def check(change: Change) -> Iterator[Finding]:
    """Yield a finding for each thing that a change adds and that is now there twice."""
    yield from _members(change)
    yield from _modules(change)


def _members(change: Change) -> Iterator[Finding]:
    """The very same import twice does no harm, and is a warning."""
    repeats = [(file, *repeat) for file in change.changed_python for repeat in _duplicates(file)]
    before: Counter[_Member] = Counter()
    for file in change.old_python if repeats else []:
        for _, member, nodes in _duplicates(file):
            before[member] = max(before[member], len(nodes))
    for file, where, (rule, code), nodes in repeats:
        if len(nodes) > before[rule, code]:
            severity = Severity.WARNING if _import_the_same(file, nodes) else Severity.PROBLEM
            message, facts = (
                f"the {rule} `{code}` is there {len(nodes)} times",
                (code, str(len(nodes))),
            )
            yield Finding("duplicate", file.path, message, facts, severity, rule, where)


def _modules(change: Change) -> Iterator[Finding]:
    for file in change.new_python:
        if not file.old:
            stem = file.path.removesuffix(".py").removesuffix("/__init__")
            pair = f"{stem}.py", f"{stem}/__init__.py"
            if all(map(change.merged.has_file, pair)) and not all(map(change.ours.has_file, pair)):
                message = f"{pair[0]} and {pair[1]} are both there, as one module name"
                yield Finding("duplicate", file.path, message, pair, rule=MODULE)


def _duplicates(file: FileDelta) -> Iterator[tuple[str, _Member, list[ast.AST]]]:
    """What stands more than once in a container, at least once on the patch's lines."""
    added = set(file.added_lines)
    for path in walking.walk(file.after, file.added_lines):
        for members in _containers(path):
            groups = defaultdict(list)
            for member, node in members:
                groups[member].append(node)
            for member, nodes in groups.items():
                if len(nodes) > 1 and any(getattr(node, "lineno", 0) in added for node in nodes):
                    yield " > ".join(filter(None, map(name_of, path))), member, nodes


def _import_the_same(file: FileDelta, nodes: list[ast.AST]) -> bool:
    if not all(isinstance(node, ast.alias) for node in nodes):
        return False
    places = {(ast.unparse(node), getattr(node, "lineno", 0)) for node in nodes}
    sources = {
        (name_of(path[-2]) if isinstance(path[-2], ast.ImportFrom) else "", alias.name)
        for path in walking.walk(file.after, sorted(line for _, line in places))
        if isinstance(alias := path[-1], ast.alias) and (ast.unparse(alias), alias.lineno) in places
    }
    return len(sources) == 1


def _containers(path: tuple[ast.AST, ...]) -> Iterator[list[tuple[_Member, ast.AST]]]:
    node = path[-1]
    if isinstance(node, ast.Dict):
        yield [(("key", ast.unparse(key)), key) for key in node.keys if key]
    elif isinstance(node, ast.List | ast.Set) or (
        isinstance(node, ast.Tuple) and _is_listing(path)
    ):
        named = (e for e in node.elts if isinstance(e, ast.Name | ast.Attribute) or _is_text(e))
        yield [(("element", ast.unparse(element)), element) for element in named]
    elif isinstance(node, ast.Module | ast.stmt | ast.excepthandler):
        scopes = [part for part in path if isinstance(part, Definition)]
        is_local = bool(scopes) and not isinstance(scopes[-1], ast.ClassDef)
        for block in (getattr(node, name, []) for name in ("body", "orelse", "finalbody")):
            yield [part for statement in block for part in _declared(statement, is_local)]


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_listing(path: tuple[ast.AST, ...]) -> bool:
    """A tuple of choices, as against `dict[str, str]`."""
    parent = path[-2]
    if isinstance(parent, ast.Subscript):
        return ast.unparse(parent.value).endswith("Literal")
    return isinstance(parent, ast.Assign | ast.AnnAssign | ast.Compare)


def _declared(statement: ast.stmt, is_local: bool) -> Iterator[tuple[_Member, ast.AST]]:
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            marks = (ast.unparse(getattr(d, "func", d)) for d in statement.decorator_list)
            if not any(mark.endswith(_REDEFINING) for mark in marks):
                yield ("name", statement.name), statement
        case ast.Import() | ast.ImportFrom():
            for alias in statement.names:
                if alias.name != "*":
                    yield ("name", str(name_of(alias))), alias
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            if not is_local:
                yield ("name", name), statement
        case _:
            for option in options(statement):
                yield ("option", option), statement
