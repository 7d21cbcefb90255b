"""Whether what our code imports from upstream is still there, and if not, where it went."""

import ast
import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from vllm_fork.pysource import modules, walking
from vllm_fork.pysource.modules import Availability, Modules
from vllm_fork.pysource.nodes import bound
from vllm_fork.rebase.finding import Finding


@dataclass(frozen=True)
class _Use:
    module: str
    name: str | None
    alias: str | None
    line: int
    needs: Availability
    is_attribute: bool = False

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.name else self.module


def newly_missing(
    path: str,
    text: bytes,
    old: Modules,
    new: Modules,
    *,
    lines: Sequence[int] | None = None,
    vendored: Mapping[str, str] | None = None,
) -> list[Finding]:
    """Return a problem for each import that worked in the old tree and fails in the new.

    `vendored` gives the name in the tree of a package that the file imports by another.
    """

    def renamed(module: str, names: Mapping[str, str]) -> str:
        for outer, inner in names.items():
            if f"{module}.".startswith(f"{outer}."):
                return inner + module.removeprefix(outer)
        return module

    findings = {}
    for use in _uses(path, text, lines):
        module = renamed(use.module, vendored or {})
        if vendored and module == use.module:
            continue  # It may be a copy that is installed separately.
        if old.source(module) is None:
            continue
        if new.availability(module, use.name) < use.needs <= old.availability(module, use.name):
            hint, home = _find_new_home(module, use.name, old, new)
            home = home and renamed(home, {v: k for k, v in (vendored or {}).items()})
            fix = _statement(use, home) if home and not use.is_attribute else None
            detail = f"`{use}` no longer exists (line {use.line}); {hint}"
            findings[str(use)] = Finding(
                "import-moved" if fix else "import", path, str(use), detail, fix
            )
    return list(findings.values())


def _uses(path: str, text: bytes, lines: Sequence[int] | None) -> Iterator[_Use]:
    package = path.rpartition("/")[0].replace("/", ".")
    imported = {}
    for statement, _ in modules.top_level(text):
        if isinstance(statement, ast.ImportFrom):
            origin = modules.absolute(statement, package)
            for alias in statement.names:
                imported[alias.asname or alias.name] = f"{origin}.{alias.name}"
        elif isinstance(statement, ast.Import):
            for alias in statement.names:
                first = alias.name.partition(".")[0]
                imported[alias.asname or first] = alias.name if alias.asname else first
    for *around, node in walking.walk(text, lines):
        if not isinstance(node, ast.alias | ast.Attribute | ast.Call):
            continue
        needs = (
            Availability.FOR_TYPING
            if any(map(modules.is_for_typing, around))
            else Availability.AT_RUN_TIME
        )
        match around[-1], node:
            case ast.ImportFrom() as statement, ast.alias(name=name):
                module = modules.absolute(statement, package)
                yield _Use(module, None if name == "*" else name, node.asname, node.lineno, needs)
            case _, ast.alias(name=name):
                yield _Use(name, None, node.asname, node.lineno, needs)
            case _, ast.Attribute(ctx=ast.Load()):
                first, _, rest = ast.unparse(node.value).partition(".")
                module = ".".join(filter(None, [imported.get(first), rest]))
                if first in imported and all(map(str.isidentifier, module.split("."))):
                    yield _Use(module, node.attr, None, node.lineno, needs, is_attribute=True)
            case _, ast.Call(args=[ast.Constant(value=str(name))]):
                if ast.unparse(node.func).endswith("import_module") and name.isprintable():
                    yield _Use(name, None, None, node.lineno, needs, is_attribute=True)


def _find_new_home(
    module: str, name: str | None, old: Modules, new: Modules
) -> tuple[str, str | None]:
    """A hint, and the module to use instead if there can be no doubt about it."""
    repository, root = new.repository, module.partition(".")[0]
    if name is None or old.source(f"{module}.{name}") is not None:
        leaf = name or module.rpartition(".")[2]
        files = [change.path for change in repository.changes(old.tree, new.tree) if not change.old]
        found = [m for m in map(modules.name_of_file, files) if m.rpartition(".")[2] == leaf]
        homes = [m.rpartition(".")[0] for m in found] if name else found
        was_defined_in = [module]
    else:
        folder = modules.top_folder(old.path(module))
        homes = _defining(new, name, folder)
        was_defined_in = _defining(old, name, folder) if homes else []
    homes = [home for home in homes if home.partition(".")[0] == root]
    was_defined_in = [home for home in was_defined_in if home.partition(".")[0] == root]
    # A namesake that was there all along is something else, unless it is all there ever was.
    if was_defined_in != homes or len(homes) > 1:
        homes, namesakes = [home for home in homes if home not in was_defined_in], homes
    else:
        namesakes = homes
    if len(homes) == 1:
        return f"it moved to {homes[0]}", homes[0]
    if namesakes:
        return f"that name is defined in {', '.join(namesakes[:5])}", None
    offered = [n for s, _ in modules.top_level(new.source(module) or b"") for n in bound(s)]
    if close := difflib.get_close_matches(name or "", offered, n=1):
        return f"the nearest name in that module is `{close[0]}`", None
    return "nothing of that name is defined elsewhere", None


@lru_cache(maxsize=64)
def _defining(tree: Modules, name: str, folder: str) -> list[str]:
    """The modules that define a name. Each search reads the whole folder."""
    paths = modules.definers(tree.repository, tree.tree, name, folder)
    return [modules.name_of_file(path) for path in paths]


def _statement(use: _Use, home: str) -> str:
    alias = f" as {use.alias}" if use.alias else ""
    return f"from {home} import {use.name}{alias}" if use.name else f"import {home}{alias}"
