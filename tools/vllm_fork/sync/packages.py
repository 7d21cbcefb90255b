"""Pin a package that vLLM requires. Its source is its official wheel, as that is installed."""

import sys
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from vllm_fork import console
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset.config import ANY, ARCHITECTURES, Pin
from vllm_fork.sync import releases, store

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

_PYTHON = f"cp3{sys.version_info.minor}"


def fetch_pin(name: str, requirement: Requirement) -> Pin:
    """Download the newest release that a requirement allows, and return its pin."""
    version, wheels = _find_release(name, requirement)
    pin = Pin(name, "", version, wheels=wheels)
    return replace(pin, commit=store.import_source(pin) or "")


def is_pure(name: str, requirement: Requirement) -> bool:
    """Return whether that release has one wheel for all machines, without downloading it."""
    return ANY in _find_release(name, requirement)[1]


def _find_release(name: str, requirement: Requirement) -> tuple[str, releases.Checksums]:
    key = f"{name}.{_PYTHON}"
    wheels = releases.known(key)
    is_exact = any(s.operator == "==" and "*" not in s.version for s in requirement.specifier)
    if not (is_exact and any(requirement.specifier.filter(wheels))):
        try:
            wheels = _fetch_wheels(name, requirement)
            releases.remember(key, wheels)
        except ForkError as error:
            if not any(requirement.specifier.filter(wheels)):
                raise
            console.warn(f"{error.cause} Going on with what the cache knows.")
    version = max(requirement.specifier.filter(wheels), key=Version, default=None)
    if version is None:
        raise ForkError(
            f"The package index has no Linux wheel of {name}{requirement.specifier} for this "
            "Python."
        )
    return version, wheels[version]


def fetch_release(name: str, version: str | None) -> Pin:
    """Download one release, by default the newest, and return its pin."""
    if version is None:
        return fetch_pin(name, Requirement(name))
    if (release := releases.as_version(version) or releases.as_version(f"v{version}")) is None:
        raise ForkError(f"{name} is pinned by its wheel, so {version} must be a version.")
    return fetch_pin(name, Requirement(f"{name}=={release.public}"))


def main_folder(repository: Repository, pin: Pin) -> str:
    """Return the folder of a project's Python package, such as `flashinfer`."""
    if not pin.is_package:
        return pin.vendor.package if pin.vendor else pin.name
    listing = repository.text("ls-tree", "-d", "--name-only", pin.commit).splitlines()
    named = [folder for folder in listing if folder.lower() in folder_names(pin.name)]
    return next(iter(named or listing), pin.name)


def folder_names(name: str) -> set[str]:
    """Return the names under which a distribution is commonly imported."""
    words = name.replace("-", "_")
    return {words, words.removesuffix("_python"), words.removeprefix("py")}


def _fetch_wheels(name: str, requirement: Requirement) -> dict[str, releases.Checksums]:
    """Return the checksums of the newest release that fits, by its version and architecture."""
    from vllm_fork.package_index import download  # Slow to import.

    listed: dict[Version, dict[str, DistributionPackage]] = {}
    for file in download.list_packages(name):
        with suppress(ValueError):
            _, version, _, tags = parse_wheel_filename(file.filename)
            is_wanted = not file.is_yanked or f"=={version}" in map(str, requirement.specifier)
            if is_wanted and not version.local:
                for architecture in filter(None, map(_architecture, tags)):
                    listed.setdefault(version, {}).setdefault(architecture, file)
    newest = max(requirement.specifier.filter(listed), default=None)
    if newest is None:
        return {}
    files = listed[newest]
    wanted = [ANY] if ANY in files else [kind for kind in ARCHITECTURES if kind in files]
    return {str(newest): {kind: download.fetch_checksum(files[kind]) for kind in wanted}}


def _architecture(tag: Tag) -> str | None:
    """Return what a wheel is for, if that is Linux with glibc and this Python."""
    is_older_abi3 = tag.abi == "abi3" and int(tag.interpreter[3:]) <= sys.version_info.minor
    if not (is_older_abi3 or tag.abi == _PYTHON or (tag.interpreter, tag.abi) == ("py3", "none")):
        return None
    if tag.platform.startswith(("manylinux", "linux")):
        return next((kind for kind in ARCHITECTURES if tag.platform.endswith(kind)), None)
    return ANY if tag.platform == ANY else None
