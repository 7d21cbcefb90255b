"""Whether this Python meets some requirements."""

import re
from collections.abc import Iterable, Mapping
from importlib import metadata

from .install import normalize


def unmet(wanted: Iterable[str], coming: Mapping[str, str]) -> list[str]:
    """Return a line for each requirement that this Python lacks, once it has `coming` versions."""
    problems = []
    queue = [(text, "") for text in wanted]
    for text, extra in queue:
        try:
            from packaging.requirements import Requirement  # Any vLLM that can start has it.
        except ImportError:
            return [f"packaging, with which to check {text}: it is not installed"]
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        try:
            installed = metadata.distribution(requirement.name)
        except metadata.PackageNotFoundError:
            problems.append(f"{text}: it is not installed")
            continue
        version = coming.get(normalize(requirement.name), installed.version)
        if not requirement.specifier.contains(version, prereleases=True):
            problems.append(f"{text}: {version} is installed")
        optional = [line for line in installed.requires or [] if _is_optional(line)]
        further = [(line, name) for name in sorted(requirement.extras) for line in optional]
        queue += [entry for entry in further if entry not in queue]
    return problems


def _is_optional(requirement: str) -> bool:
    return bool(re.search(r";.*\bextra\b", requirement))
