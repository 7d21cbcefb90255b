"""CI's constraints file keeps up with `pyproject.toml`."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def test_every_dependency_is_pinned_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / ".ci/constraints.txt").read_text().splitlines()
    pins = {pin.name: str(pin.specifier).removeprefix("==") for pin in map(Requirement, lines)}
    for needed in map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]
    ):
        pin = pins.get(canonicalize_name(needed.name))
        assert pin, f"Run `make constraints`: {needed} is not pinned."
        assert pin in needed.specifier, f"Run `make constraints`: {needed} is pinned to {pin}."
