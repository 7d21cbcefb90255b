"""The overlay's imports point one way, and its ties to vLLM are ones that a rebase can see."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from vllm_fork.patchset import features
from vllm_fork.patchset.features import FeatureChoice
from vllm_fork.patchset.fork import Fork
from vllm_fork.pysource.imports import needed
from vllm_fork.pysource.modules import name_of_file

PATCHSET = Path(__file__).parents[2] / "patchset"
OVERLAY = PATCHSET / "overlay" / "vllm_gemlite"
FORK = Fork.find(PATCHSET).load()
ADDED_IMPORT = re.compile(r"(?m)^\+\s*from (vllm_gemlite\S*) import")

GEMLITE = ["formats", "calibration", "gemm", "layers", "linear"]
GEMLITE += ["methods", "backend", "export", "bench"]
"""From the bottom. Each may import those before it."""
BESIDE = ["timings", "sampling", "host"]
WITHOUT_VLLM = ["formats", "calibration", "gemm"]
TOP = {
    "__init__": set(),
    "__main__": {"_commands"},
    "_commands": {"bench", "export"},
    "_vendor": set(),
}


def module_name(path):
    parts = path.relative_to(OVERLAY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {module_name(path): ast.parse(path.read_bytes()) for path in OVERLAY.rglob("*.py")}


def imports(tree):
    """Every import, be it in a function or for the type checker alone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in MODULES else node.module


def package_of(module):
    return (module.split(".") + ["__init__"])[1]  # noqa: RUF005


def may_import(package):
    if package in GEMLITE:
        return set(GEMLITE[: GEMLITE.index(package) + 1])
    if package == "host":
        return {"sampling", package}
    return {package} if package in BESIDE else TOP[package]


@pytest.mark.parametrize("module", sorted(MODULES))
def test_a_module_imports_only_its_own_layer_and_those_below(module):
    package, imported = package_of(module), set(imports(MODULES[module]))
    ours = {package_of(name) for name in imported if name.startswith("vllm_gemlite.")}
    assert ours <= may_import(package)
    if package in WITHOUT_VLLM:
        assert not [name for name in imported if name.partition(".")[0] == "vllm"]


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imports(tree)) & MODULES.keys() for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES) > 50


def test_the_patches_import_modules_that_exist():
    patches = [path.read_text() for path in PATCHSET.glob("vllm/*.patch")]
    imported = {name for text in patches for name in ADDED_IMPORT.findall(text)}
    assert imported
    assert imported <= MODULES.keys()


def silent_lookups(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            name = node.func.id
            if name in ("hasattr", "setattr", "globals") or (name, len(node.args)) == (
                "getattr",
                3,
            ):
                yield ast.unparse(node)


def test_nothing_is_looked_up_with_a_silent_default_or_set_behind_the_type_checker():
    assert list(
        silent_lookups(ast.parse("getattr(a, 'b', 0), getattr(a, 'b'), hasattr(a, 'c')"))
    ) == [
        "getattr(a, 'b', 0)",
        "hasattr(a, 'c')",
    ]
    found = {name: calls for name, tree in MODULES.items() if (calls := list(silent_lookups(tree)))}
    assert not found


@pytest.mark.parametrize("feature", [*FORK.config.features, "none"])
def test_a_feature_alone_has_every_module_that_it_imports(feature):
    choice = FeatureChoice(FORK.config.features, features.choose(FORK, [feature], []))
    present = {path for path in FORK.overlay if choice.has_overlay_file(path)}
    absent = {name_of_file(path) for path in FORK.overlay.keys() - present}
    imported = {n for p in present for n in needed(p, FORK.overlay[p].content)}
    for patch in FORK.series["vllm"].patches:
        if choice.has_patch("vllm", patch.name):
            imported |= set(ADDED_IMPORT.findall(patch.raw.decode()))
    assert absent
    assert not {name for name in imported if {name, name.rpartition(".")[0]} & absent}
