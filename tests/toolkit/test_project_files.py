"""CI's constraints and the changelog keep up with `pyproject.toml`, and links with the pages."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from manual import PAGES, ROOT, prose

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


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub("`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
