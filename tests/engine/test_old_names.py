"""Every row of the table of earlier names leads to something."""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_gemlite._renamed import ATTRIBUTES, MODULES

FIRST_RELEASE = Path(__file__).with_name("imported_by_d80f3b6.txt")


@pytest.mark.parametrize("old", MODULES)
def test_an_old_module_has_its_successors_attributes(old):
    module, successor = importlib.import_module(old), importlib.import_module(MODULES[old])
    for name, value in vars(successor).items():
        has_own_row = f"{old}:{name}" in ATTRIBUTES or f"{old}.{name}" in MODULES
        if not name.startswith("_") and not has_own_row:
            assert getattr(module, name) is value
    assert not hasattr(module, "no_such_name")


def test_an_old_attribute_is_its_successor():
    for old, new in ATTRIBUTES.items():
        assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new), old


@pytest.mark.parametrize("name", FIRST_RELEASE.read_text().split())
def test_what_the_first_releases_patches_import_is_there(name):
    assert pkgutil.resolve_name(name) is not None


def test_the_table_imports_nothing_until_it_is_asked():
    code = "import sys, vllm_gemlite; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sorted(name for name in loaded if name.startswith(("vllm", "torch"))) == [
        "vllm_gemlite",
        "vllm_gemlite._renamed",
    ]
