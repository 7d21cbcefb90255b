"""What vLLM requires of other packages, and the pins that meet that."""

import difflib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vllm_fork.build import declarations
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset.config import ARCHITECTURES, VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.series import stack
from vllm_fork.sync import packages, store

_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "extra": ""}


def of_fork(fork: Fork) -> dict[str, Requirement]:
    """Return what the fork's patched vLLM requires."""
    pin = fork.pin(VLLM)
    applied = stack.squash(store.ensure(pin), pin, fork.series(VLLM))
    return in_source(applied.repository, applied.tip)


def fetch_pin(fork: Fork, given: str) -> Pin:
    """Return the fork's pin of a package, or else one of the newest release that vLLM allows."""
    name, pins = canonicalize_name(given), fork.config().pins
    if name in pins:
        return pins[name]
    requirements = of_fork(fork)
    if name not in requirements:
        similar = difflib.get_close_matches(name, requirements, n=1)
        raise ForkError(
            f"{fork.pin(VLLM)} does not require {given}.",
            f"Did you mean {similar[0]}?"
            if similar
            else "To patch a package, first require it in a patch to requirements/common.txt.",
        )
    return packages.fetch_pin(name, requirements[name])


def in_source(repository: Repository, tree: str) -> dict[str, Requirement]:
    """Return what a tree of vLLM requires for CUDA, by each package's normal name."""
    try:
        return by_name(declarations.requirements(partial(repository.read, tree)))
    except declarations.Unspliceable:
        return {}


def by_name(lines: Iterable[str]) -> dict[str, Requirement]:
    """Return the requirements that hold on Linux with no extra. Those on one package are joined."""
    requirements: dict[str, Requirement] = {}
    for line in lines:
        with suppress(InvalidRequirement):
            requirement = Requirement(line)
            if applies(requirement):
                first = requirements.setdefault(canonicalize_name(requirement.name), requirement)
                first.specifier &= requirement.specifier
    return requirements


def applies(requirement: Requirement) -> bool:
    machines = (_LINUX | {"platform_machine": machine} for machine in ARCHITECTURES)
    return not requirement.marker or any(map(requirement.marker.evaluate, machines))


def allows(requirement: Requirement, version: str | None) -> bool:
    return requirement.specifier.contains(version or "0", prereleases=True)


def follow(pin: Pin, requirement: Requirement | None) -> Pin:
    """Return the pin if the requirement allows it, and otherwise the newest that it allows."""
    if requirement is None or allows(requirement, pin.version):
        return pin
    return packages.fetch_pin(pin.name, requirement)
