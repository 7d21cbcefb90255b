"""Find what a variant still imports from the overlay files and packages that it leaves out."""

import ast
import itertools
from collections.abc import Iterator, Sequence

from vllm_fork.build import declarations, spliceability
from vllm_fork.errors import CheckFailed, itemize
from vllm_fork.patchset.config import OVERLAY
from vllm_fork.patchset.fork import CONFIG, Patchset
from vllm_fork.pysource import modules, walking
from vllm_fork.pysource.nodes import dotted
from vllm_fork.series import stack
from vllm_fork.series.stack import Stack
from vllm_fork.sync import store

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}


def require_none(whole: Patchset, derived: Patchset) -> None:
    """Raise if the variant has an import or an entry point that only the whole patchset serves."""
    left_out = whole.overlay.keys() - derived.overlay.keys()
    absent = {modules.name_of_file(path) for path in left_out if path.endswith(".py")}
    for name, pin in whole.config.pins.items():
        if pin.vendor and name not in derived.config.pins:
            absent.add(pin.vendor.into.replace("/", "."))
    if not absent:
        return
    uses = [
        (f"patchset/{OVERLAY}/{path}", name)
        for path, file in derived.overlay.items()
        for name in needed_imports(path, file.content)
    ]
    for name, pin in derived.config.pins.items():
        with store.ensure(pin).open_reader() as repository:
            uses += _uses_in_series(stack.squash(repository, pin, derived.series[name]))
    problems = {
        f"{user} needs {module}"
        for user, name in uses
        for module in absent
        if f"{name}.".startswith(f"{module}.")
    }
    if problems:
        raise CheckFailed(
            f"The chosen features import what they leave out:{itemize(sorted(problems))}",
            f"Choose that feature too. Or, in patchset/{CONFIG}, put the importer in the same "
            "feature, or in one that `needs` it.",
        )


def _uses_in_series(applied: Stack) -> Iterator[tuple[str, str]]:
    """Yield each patched file with each name that it imports or declares as an entry point."""
    vendor = applied.pin.vendor
    for path in (change.path for change in applied.changes if change.new):
        user, text = f"{path} (in {applied.blame(path)})", applied.read(path)[1] or b""
        names: list[str] = []
        if vendor:
            if vendor.includes(path):
                names += needed_imports(vendor.into + path.removeprefix(vendor.package), text)
        elif spliceability.is_shipped(path):
            names += needed_imports(path, text)
        elif path == declarations.PYPROJECT:
            names += _entry_points(text)
        yield from ((user, name) for name in names)


def _entry_points(pyproject: bytes) -> list[str]:
    try:
        groups = declarations.entry_points(pyproject).values()
    except declarations.Unspliceable:
        return []  # The build says what is wrong with the file.
    return [target.partition(":")[0].strip() for group in groups for target in group.values()]


def needed_imports(path: str, text: bytes) -> Iterator[str]:
    """Yield the dotted names that a file imports and cannot do without."""
    if not path.endswith(".py"):
        return
    for lineage in walking.walk(text, None):
        match lineage[-1]:
            case ast.Import(names=aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(names=aliases) as statement:
                module = modules.absolute(statement, modules.package_of(path))
                names = [f"{module}.{alias.name}" for alias in aliases]
            case ast.Call(args=[ast.Constant(value=str(name)), *_]) if _calls(
                lineage[-1], "import_module"
            ):
                names = [name]
            case _:
                continue
        if not _is_optional(lineage):
            yield from names


def _is_optional(lineage: Sequence[ast.AST]) -> bool:
    """Whether an import is for typing alone, or its code asks first or expects it to fail."""
    for outer, inner in itertools.pairwise(lineage):
        match outer:
            case ast.If(test=test, body=body) if inner in body:
                if modules.is_for_typing(outer) or _finds_a_module(test):
                    return True
            case ast.Try(body=body, handlers=handlers) if inner in body:
                if any(each.type and _names_import_error(each.type) for each in handlers):
                    return True
            case ast.With(items=items):
                managers = (item.context_expr for item in items)
                if any(_calls(m, "suppress") and _names_import_error(m) for m in managers):
                    return True
    return False


def _finds_a_module(test: ast.expr) -> bool:
    match test:
        case ast.Compare(left=left, ops=[ast.IsNot()], comparators=[ast.Constant(value=None)]):
            return _calls(left, "find_spec")
    return _calls(test, "find_spec")


def _calls(node: ast.AST, function: str) -> bool:
    return isinstance(node, ast.Call) and dotted(node.func)[-1:] == (function,)


def _names_import_error(expression: ast.expr) -> bool:
    return any(isinstance(n, ast.Name) and n.id in _IMPORT_ERRORS for n in ast.walk(expression))
