"""Keys, elements, options and definitions that a patch adds and upstream now has as well."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator

from vllm_fork.pysource import walking
from vllm_fork.pysource.modules import Modules
from vllm_fork.pysource.nodes import Definition, name_of, options
from vllm_fork.rebase.finding import Finding, Findings
from vllm_fork.series.delta import FileDelta

_REDEFINING = ("overload", "setter", "deleter", "register")


def newly_duplicated(old: list[FileDelta], new: list[FileDelta]) -> Findings:
    """Return a finding for each thing that the patch adds and that is now there twice.

    The very same import twice does no harm, and is a warning.
    """
    findings, found = Findings(), [(file, *each) for file in new for each in _duplicates(file)]
    before: Counter[str] = Counter()
    for file in old if found else []:
        for _, what, nodes in _duplicates(file):
            before[what] = max(before[what], len(nodes))
    for file, where, what, nodes in found:
        if len(nodes) > before[what]:
            finding = Finding("duplicate", file.path, where, f"{what} is there {len(nodes)} times")
            (findings.warnings if _import_the_same(file, nodes) else findings.problems).append(
                finding
            )
    return findings


def shadowed_modules(new: list[FileDelta], before: Modules, after: Modules) -> list[Finding]:
    """Return a problem for each new file that makes a package and a module share a name."""
    findings = []
    for file in new:
        if file.is_python and not file.old:
            stem = file.path.removesuffix(".py").removesuffix("/__init__")
            pair = f"{stem}.py", f"{stem}/__init__.py"
            if all(map(after.has_file, pair)) and not all(map(before.has_file, pair)):
                detail = f"{pair[0]} and {pair[1]} are both there, as one module name"
                findings.append(Finding("duplicate", file.path, "", detail))
    return findings


def _duplicates(file: FileDelta) -> Iterator[tuple[str, str, list[ast.AST]]]:
    """What stands more than once in a container, at least once on the patch's lines."""
    for path in walking.walk(file.after, file.added_lines):
        for members in _containers(path):
            groups = defaultdict(list)
            for what, node in members:
                groups[what].append(node)
            for what, nodes in groups.items():
                if len(nodes) > 1 and any(_starts_on(node, file.added_lines) for node in nodes):
                    yield " > ".join(filter(None, map(name_of, path))), what, nodes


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


def _starts_on(node: ast.AST, lines: list[int]) -> bool:
    return getattr(node, "lineno", 0) in lines


def _containers(path: tuple[ast.AST, ...]) -> Iterator[list[tuple[str, ast.AST]]]:
    node = path[-1]
    if isinstance(node, ast.Dict):
        yield [(f"the key `{ast.unparse(key)}`", key) for key in node.keys if key]
    elif isinstance(node, ast.List | ast.Set) or (
        isinstance(node, ast.Tuple) and _is_listing(path)
    ):
        named = (e for e in node.elts if isinstance(e, ast.Name | ast.Attribute) or _is_text(e))
        yield [(f"the element `{ast.unparse(element)}`", element) for element in named]
    elif isinstance(node, ast.Module | ast.stmt | ast.excepthandler):
        scopes = [each for each in path if isinstance(each, Definition)]
        is_local = bool(scopes) and not isinstance(scopes[-1], ast.ClassDef)
        for block in (getattr(node, name, []) for name in ("body", "orelse", "finalbody")):
            yield [each for statement in block for each in _declared(statement, is_local)]


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_listing(path: tuple[ast.AST, ...]) -> bool:
    """A tuple of choices, as against `dict[str, str]`."""
    parent = path[-2]
    if isinstance(parent, ast.Subscript):
        return ast.unparse(parent.value).endswith("Literal")
    return isinstance(parent, ast.Assign | ast.AnnAssign | ast.Compare)


def _declared(statement: ast.stmt, is_local: bool) -> Iterator[tuple[str, ast.AST]]:
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            marks = (ast.unparse(getattr(d, "func", d)) for d in statement.decorator_list)
            if not any(mark.endswith(_REDEFINING) for mark in marks):
                yield f"the name `{statement.name}`", statement
        case ast.Import() | ast.ImportFrom():
            for alias in statement.names:
                if alias.name != "*":
                    yield f"the name `{name_of(alias)}`", alias
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            if not is_local:
                yield f"the name `{name}`", statement
        case _:
            for option in options(statement):
                yield f"the option `{option}`", statement
