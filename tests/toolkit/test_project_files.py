"""CI's constraints, the changelog, the chart and the links keep up with their sources."""

import re
import subprocess
import sys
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


def test_the_chart_is_the_one_that_the_benchmark_draws_from_its_results(tmp_path):
    program, chart = ROOT / "benchmarks/engine/quality_chart.py", tmp_path / "chart.svg"
    subprocess.run([sys.executable, program, program.with_name("quality.json"), chart], check=True)
    assert chart.read_text() == (ROOT / "docs/reference/quality.svg").read_text()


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
