"""Carry what a series does to requirements and extras into METADATA's headers."""

import re
from functools import partial

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_fork import console
from vllm_fork.build import declarations, spliceability
from vllm_fork.build.declarations import Unspliceable
from vllm_fork.build.official import OfficialWheel
from vllm_fork.series.stack import Stack

Headers = list[tuple[str, str]]

_REQUIRES = "Requires-Dist"
_EXTRA = "Provides-Extra"
_TORCH = "torch"


def carry_requirements(headers: Headers, stack: Stack, touched: str, device: str) -> Headers:
    """Return the headers with the series' changes to the requirements.

    Only the difference is applied, so that what `setup.py` made of the rest stays.
    """
    try:
        old, new = (
            declarations.requirements(partial(stack.repository.read, commit), device)
            for commit in (stack.pin.commit, stack.tip)
        )
        special = declarations.special_requirements(stack.read(declarations.SETUP)[0])
    except Unspliceable as reason:
        raise spliceability.refusal(stack, [(touched, str(reason))]) from None
    before = {_parse(line, path, stack): path for line, path in old.items()}
    after = {_parse(line, path, stack): path for line, path in new.items()}
    official = [Requirement(value) for name, value in headers if name == _REQUIRES]
    filtered = [
        text for text in special if not any(text in str(requirement) for requirement in official)
    ]

    removed = [requirement for requirement in before if requirement not in after]
    added = [requirement for requirement in after if requirement not in before]
    doubtful = [
        (before[requirement], requirement) for requirement in removed if requirement not in official
    ]
    doubtful += [
        (after[requirement], requirement)
        for requirement in added
        if any(t in str(requirement) for t in filtered)
    ]
    if doubtful:
        reasons = [
            (p, f"changes {requirement}, which setup.py drops or rewrites")
            for p, requirement in doubtful
        ]
        raise spliceability.refusal(stack, reasons)
    kept = [(n, v) for n, v in headers if n != _REQUIRES or Requirement(v) not in removed]
    return kept + [(_REQUIRES, str(requirement)) for requirement in added]


def check_torch(stack: Stack, path: str, wheel: OfficialWheel) -> None:
    """Refuse a requirement in this file that rules out the binaries' own torch."""
    linked = {
        Version(specifier.version).public
        for requirement in map(Requirement, wheel.metadata.get_all(_REQUIRES, []))
        for specifier in requirement.specifier
        if requirement.name == _TORCH and specifier.operator == "==" and "*" not in str(specifier)
    }
    old, new = (
        declarations.requirements(partial(stack.repository.read, commit), wheel.device)
        for commit in (stack.pin.commit, stack.tip)
    )
    for line in [line for line in new if new[line] == path and line not in old]:
        requirement = _parse(line, path, stack)
        if canonicalize_name(requirement.name) != _TORCH or not linked:
            continue
        wanted = SpecifierSet(re.sub(r"\+[\w.]+", "", str(requirement.specifier)))
        builds = " or ".join(sorted(linked))
        if not any(wanted.contains(version, prereleases=True) for version in linked):
            raise Unspliceable(f"requires {requirement}, but the binaries need torch {builds}")
        if not any(specifier.operator == "==" for specifier in wanted):
            console.warn(f"{path} allows {requirement}, but the binaries need torch {builds}.")


def carry_extras(headers: Headers, stack: Stack) -> Headers:
    """Return the headers with the series' changes to `extras_require`."""
    old, new = stack.read(declarations.SETUP)
    for spelling, lines in declarations.changed_extras(old or b"", new or b"").items():
        extra = canonicalize_name(spelling)
        condition = f'extra == "{extra}"'
        headers = [
            (name, value)
            for name, value in headers
            if not (name == _EXTRA and canonicalize_name(value) == extra)
            and not (name == _REQUIRES and value.endswith(condition))
        ]
        if lines is not None:
            headers.append((_EXTRA, extra))
            for line in lines:
                requirement = _parse(line, declarations.SETUP, stack)
                requirement.marker = Marker(
                    f"({requirement.marker}) and {condition}" if requirement.marker else condition
                )
                headers.append((_REQUIRES, str(requirement)))
    return headers


def _parse(line: str, path: str, stack: Stack) -> Requirement:
    try:
        return Requirement(line)
    except InvalidRequirement:
        raise spliceability.refusal(
            stack, [(path, f"has the invalid requirement {line!r}")]
        ) from None
