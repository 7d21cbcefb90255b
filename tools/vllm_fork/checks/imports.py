"""Whether what our code imports from upstream is still there, and if not, where it went."""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from vllm_fork.checks.change import Change
from vllm_fork.checks.finding import Finding
from vllm_fork.pysource import imports, modules, renames
from vllm_fork.pysource.imports import Import
from vllm_fork.pysource.modules import Availability, Modules
from vllm_fork.pysource.nodes import bound
from vllm_fork.pysource.symbols import Symbol

RULE = "missing-import"


def check(change: Change) -> Iterator[Finding]:
    """Yield a problem for each import that worked before the merge and fails after it."""
    old, new = change.ours, change.merged
    vendor = change.series.pin.vendor if change.is_overlay else None
    for file in change.new_python:
        missing = {}
        for use in imports.scan(file.path, file.after, file.added_lines):
            module = use.module
            if vendor:  # Under its own name, it may be a copy that is installed separately.
                module = _rerooted(use.module, vendor.into, vendor.package) or ""
            needs = Availability.FOR_TYPING if use.is_for_typing else Availability.AT_RUN_TIME
            if not module or old.source(module) is None:
                continue
            if new.availability(module, use.name) < needs <= old.availability(module, use.name):
                missing[str(use)] = use, module
        for use, module in missing.values():
            hint, home = _find_new_home(module, use.name, old, new)
            if home and vendor:
                home = _rerooted(home, vendor.package, vendor.into)
            problem = _problem(file.path, use, hint)
            if home and use.is_statement:
                yield replace(problem, kind="import-moved", fix=_statement(use, home))
            elif not vendor and (renamed := _find_new_name(use, old, new)):
                hint = f"upstream's callers now use `{renamed}`"
                fix = f"from {renamed.module} import {renamed.name[0]}"
                yield replace(problem, kind="import-renamed", hint=hint, fix=fix)
            else:
                yield problem


def _problem(path: str, use: Import, hint: str) -> Finding:
    name, lines = str(use), (use.line,)
    message = f"`{name}` no longer exists"
    return Finding("import", path, message, (name,), rule=RULE, where=name, lines=lines, hint=hint)


def _rerooted(module: str, folder: str, new_folder: str) -> str | None:
    """A module's name once its package is in another folder. None if it is not of that package."""
    package = folder.replace("/", ".")
    if not f"{module}.".startswith(f"{package}."):
        return None
    return new_folder.replace("/", ".") + module.removeprefix(package)


def _find_new_name(use: Import, old: Modules, new: Modules) -> Symbol | None:
    if use.name is None or old.source(str(use)) is not None:
        return None
    return renames.find(old, new, Symbol(use.module, (use.name,)))


def _find_new_home(
    module: str, name: str | None, old: Modules, new: Modules
) -> tuple[str, str | None]:
    """A hint, and the module to use instead if there can be no doubt about it."""
    repository, root = new.repository, module.partition(".")[0]
    if name is None or old.source(f"{module}.{name}") is not None:
        leaf = name or module.rpartition(".")[2]
        files = [change.path for change in repository.changes(old.tree, new.tree) if not change.old]
        added = [m for m in map(modules.name_of_file, files) if m.rpartition(".")[2] == leaf]
        homes = [m.rpartition(".")[0] for m in added] if name else added
        was_defined_in = [module]
    else:
        folder = modules.top_folder(old.path(module))
        homes = _defining(new, name, folder)
        was_defined_in = _defining(old, name, folder) if homes else []
    homes = [home for home in homes if home.partition(".")[0] == root]
    was_defined_in = [home for home in was_defined_in if home.partition(".")[0] == root]
    # A definition that was there all along is something else, unless it is all there ever was.
    if was_defined_in != homes or len(homes) > 1:
        homes, same_name = [home for home in homes if home not in was_defined_in], homes
    else:
        same_name = homes
    if len(homes) == 1:
        return f"it moved to {homes[0]}", homes[0]
    if same_name:
        return f"that name is defined in {', '.join(same_name[:5])}", None
    offered = [n for s, _ in modules.top_level(new.source(module) or b"") for n in bound(s)]
    if close := difflib.get_close_matches(name or "", offered, n=1):
        return f"the nearest name in that module is `{close[0]}`", None
    return "nothing of that name is defined elsewhere", None


@lru_cache(maxsize=64)
def _defining(tree: Modules, name: str, folder: str) -> list[str]:
    """The modules that define a name. Each search reads the whole folder."""
    paths = modules.definers(tree.repository, tree.tree, name, folder)
    return [modules.name_of_file(path) for path in paths]


def _statement(use: Import, home: str) -> str:
    alias = f" as {use.alias}" if use.alias else ""
    return f"from {home} import {use.name}{alias}" if use.name else f"import {home}{alias}"
