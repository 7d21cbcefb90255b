"""What vLLM's source declares about its distribution, read without running `setup.py`."""

import ast
import posixpath
import re
from collections.abc import Callable
from typing import Any

from vllm_fork.errors import ForkError
from vllm_fork.text import decode, parse_toml

PYPROJECT = "pyproject.toml"
SETUP = "setup.py"
README = "README.md"
LICENSE = "LICENSE"
FILES = (PYPROJECT, SETUP, README, LICENSE)

_SCRIPT_GROUPS = {"scripts": "console_scripts", "gui-scripts": "gui_scripts"}
_BUILD_TOOLS = ("setuptools", "distutils", "vcs-versioning", "cmake", "scikit-build", "maturin")


class Unspliceable(Exception):
    """A change cannot be spliced. The text follows the file's name in a sentence."""


def check(path: str, old: bytes | None, new: bytes | None) -> None:
    """Refuse a change to one of `FILES` that goes beyond what the wheel's metadata can carry."""
    if old is None or new is None:
        raise Unspliceable("is needed as it is by upstream's build")
    if path == PYPROJECT:
        before, after = _build_settings(old), _build_settings(new)
        if keys := sorted(k for k in before | after if before.get(k) != after.get(k)):
            raise Unspliceable(f"changes {', '.join(keys)}; a splice carries only entry points")
        entry_points(new)
    elif path == SETUP:
        if ast.dump(_split_setup(old)[0]) != ast.dump(_split_setup(new)[0]):
            raise Unspliceable(
                "changes the build itself; a splice carries only extras and package data"
            )
        changed_extras(old, new)


def entry_points(pyproject: bytes) -> dict[str, dict[str, str]]:
    """Return the entry points that a `pyproject.toml` declares, by group and name."""
    project = _parse_toml(pyproject).get("project", {})
    groups = {group: project[key] for key, group in _SCRIPT_GROUPS.items() if key in project}
    groups |= project.get("entry-points", {})
    for name, group in groups.items():
        if not isinstance(group, dict) or not all(isinstance(v, str) for v in group.values()):
            raise Unspliceable(f"has entry points in {name} that are not a table of strings")
    return groups


def changed_extras(old: bytes, new: bytes) -> dict[str, list[str] | None]:
    """Return the requirements of each extra that differs; None for one that is gone."""
    before, after = _split_setup(old)[1], _split_setup(new)[1]
    changed: dict[str, list[str] | None] = {name: None for name in before if name not in after}
    for name, node in after.items():
        if name not in before or ast.dump(before[name]) != ast.dump(node):
            items = node.elts if isinstance(node, ast.List | ast.Tuple) else [None]
            changed[name] = [_literal(item, f"the extra {name}") for item in items]
    return changed


def added_package_data(old: bytes | None, new: bytes | None) -> list[str]:
    """Return the patterns that `package_data` gains, from the top of the repository."""
    before, after = (_take_package_data(parse_python(source)) for source in (old, new))
    if removed := sorted(before - after):
        raise Unspliceable(f"takes {removed[0]} out of `package_data`")
    return sorted(after - before)


def requirements(read: Callable[[str], bytes | None], device: str = "cuda") -> dict[str, str]:
    """Return each requirement of the build for a device, with the file that states it."""
    stated_in: dict[str, str] = {}
    visited = set()

    def visit(path: str) -> None:
        visited.add(path)
        if (content := read(path)) is None:
            raise Unspliceable(f"leaves the requirements without {path}")
        for raw_line in decode(content).splitlines():
            line = re.sub(r"(^|\s)#.*", "", raw_line).strip()
            if line.startswith("-r "):
                included = posixpath.normpath(f"requirements/{line.split()[1]}")
                if included not in visited:
                    visit(included)
            elif line and not line.startswith("--"):
                stated_in[line] = path

    visit(f"requirements/{device}.txt")
    return stated_in


def special_requirements(setup: bytes | None) -> list[str]:
    """Return text that makes `get_requirements()` drop or rewrite a line: each `"..." in req`."""
    return [
        str(node.left.value)
        for function in parse_python(setup).body
        if isinstance(function, ast.FunctionDef) and function.name == "get_requirements"
        for node in ast.walk(function)
        if isinstance(node, ast.Compare)
        and isinstance(node.left, ast.Constant)
        and isinstance(node.ops[0], ast.In)
        and ast.unparse(node.comparators[0]) == "req"
    ]


def parse_python(source: bytes | None) -> ast.Module:
    """Parse a build script, or raise `Unspliceable`."""
    try:
        return ast.parse(source or b"")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Unspliceable(f"is not valid Python: {error}") from None


def _parse_toml(source: bytes) -> dict[str, Any]:
    try:
        return parse_toml(source, "")
    except ForkError as error:
        raise Unspliceable(error.cause.strip(" ,.")) from None


def _build_settings(pyproject: bytes) -> dict[str, object]:
    """Everything but the entry points and the settings of linters and the like."""
    document = _parse_toml(pyproject)
    project, tools = document.get("project", {}), document.get("tool", {})
    return (
        {"build-system": document.get("build-system")}
        | {
            f"project.{k}": v
            for k, v in project.items()
            if k not in (*_SCRIPT_GROUPS, "entry-points")
        }
        | {f"tool.{k}": v for k, v in tools.items() if k.startswith(_BUILD_TOOLS)}
    )


def _split_setup(source: bytes) -> tuple[ast.Module, dict[str, ast.expr]]:
    """`setup.py` without its package data and its dict of extras, and that dict."""
    module, extras = parse_python(source), {}
    _take_package_data(module)
    for node in ast.walk(module):
        is_extras = isinstance(node, ast.keyword) and node.arg == "extras_require"
        if is_extras and isinstance(table := getattr(node, "value", None), ast.Dict):
            names = [_literal(key, "the name of an extra") for key in table.keys]
            extras = dict(zip(names, table.values, strict=True))
            table.keys, table.values = [], []
    return module, extras


def _take_package_data(module: ast.Module) -> set[str]:
    """Remove the plain strings from the lists of `package_data`, and return them as paths."""
    patterns = set()
    for node in ast.walk(module):
        match node:
            case (
                ast.keyword(arg="package_data", value=ast.Dict() as table)
                | ast.Assign(targets=[ast.Name(id="package_data")], value=ast.Dict() as table)
            ):
                for key, value in zip(table.keys, table.values, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(value, ast.List):
                        folder = str(key.value).replace(".", "/") or "*"
                        plain = [item for item in value.elts if isinstance(item, ast.Constant)]
                        patterns |= {f"{folder}/{item.value!s}" for item in plain}
                        value.elts = [item for item in value.elts if item not in plain]
    return patterns


def _literal(node: ast.expr | None, subject: str) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    raise Unspliceable(f"computes {subject}, which only running it would reveal")
