"""CI's constraints file and the changelog keep up with `pyproject.toml`."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_every_dependency_is_pinned_within_its_range():
    lines = (ROOT / ".ci/constraints.txt").read_text().splitlines()
    pins = {pin.name: str(pin.specifier).removeprefix("==") for pin in map(Requirement, lines)}
    for needed in map(
        Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]
    ):
        pin = pins.get(canonicalize_name(needed.name))
        assert pin, f"Run `make constraints`: {needed} is not pinned."
        assert pin in needed.specifier, f"Run `make constraints`: {needed} is pinned to {pin}."


def test_the_changelog_starts_with_these_versions():
    number = tomllib.loads((ROOT / "patchset/fork.toml").read_text())["release"]["number"]
    heading = re.search("(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[1]
    assert heading == f"Toolkit {PROJECT['version']}, wheel release {number}"
