"""Pin a release from the package index."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from packaging.utils import BuildTag, parse_wheel_filename
from packaging.version import Version

from vllm_fork import console, records, storage
from vllm_fork.errors import ForkError
from vllm_fork.package_index.artifact import Artifact
from vllm_fork.patchset.config import ARCHITECTURES, VLLM, Pin
from vllm_fork.sync import store

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

_SOURCE = "source"
_FIRST = {architecture: f"first {architecture}" for architecture in ARCHITECTURES}
"""Upstream at times moves a release's tag and builds its wheels again, but never its archive. So
the last wheel goes with the tag, and the first, which is then listed too, with the archive."""

Checksums = dict[str, str]
"""Of a release's source archive, and of its wheel for each architecture."""


def as_version(text: str | None) -> Version | None:
    """Return the version that a name stands for, or None for a branch or a commit id."""
    try:
        return Version(text) if text and ("." in text or text.startswith("v")) else None
    except ValueError:
        return None


def fetch_pin(current: Pin, version: Version | None) -> Pin:
    """Download a release, by default the newest, and return its pin.

    `current` gives what does not change.
    """
    wanted = {_SOURCE, *((*ARCHITECTURES, *_FIRST.values()) if current.name == VLLM else ())}
    if version is None:
        version = _fetch_newest(current.name)
        if (pinned := as_version(current.version)) and pinned >= version and not current.git:
            return current
    if not current.git and as_version(current.version) == version:
        return current
    checksums = fetch_checksums(current.name, version, wanted, needed={_SOURCE, *current.wheels})
    if _SOURCE not in checksums:
        raise ForkError(
            f"The package index has no source archive of {current.name} {version}.",
            "Name another release.",
        )
    wheels = {
        kind: checksums.get(_FIRST[kind], checksums[kind])
        for kind in ARCHITECTURES
        if kind in checksums
    }
    new = Pin(
        current.name, "", str(version), checksums[_SOURCE], wheels=wheels, vendor=current.vendor
    )
    return replace(new, commit=store.import_source(new) or "")


def fetch_checksums(
    project: str, version: Version, wanted: set[str], needed: set[str]
) -> Checksums:
    """Return the checksums of a release's files.

    These never change, so the index is asked only while a needed one is unknown.
    """
    cached = known(project).get(str(version), {})
    if not needed <= cached.keys():
        try:
            listed = _fetch_listing(project).get(version, {})
        except ForkError as error:
            if not cached.keys() & wanted:
                raise
            console.warn(f"{error.cause} Going on with what the cache knows.")
        else:
            from vllm_fork.package_index import download

            cached |= {
                kind: download.fetch_checksum(listed[kind]) for kind in wanted & listed.keys()
            }
            remember(project, {str(version): cached})
    kinds = _SOURCE, *ARCHITECTURES, *_FIRST.values()
    return {kind: cached[kind] for kind in kinds if kind in wanted & cached.keys()}


def fetch_versions(project: str) -> list[Version]:
    """Return the final releases that have a source archive, oldest first."""
    try:
        listed = {str(version): set(files) for version, files in _fetch_listing(project).items()}
    except ForkError as error:
        listed = {version: set(files) for version, files in known(project).items()}
        if not listed:
            raise
        console.warn(f"{error.cause} Going on with what the cache knows.")
    versions = (Version(name) for name, kinds in listed.items() if _SOURCE in kinds)
    return sorted(version for version in versions if not version.is_prerelease)


def _fetch_newest(project: str) -> Version:
    """One that is final and not yanked, and for vLLM has a wheel to build on."""
    complete = [
        version
        for version, files in _fetch_listing(project).items()
        if not version.is_prerelease
        and _SOURCE in files
        and not files[_SOURCE].is_yanked
        and (project != VLLM or len(files) > 1)
    ]
    if not complete:
        raise ForkError(f"The package index has no release of {project} with a source archive.")
    return max(complete)


def _fetch_listing(project: str) -> "dict[Version, dict[str, DistributionPackage]]":
    from vllm_fork.package_index import (
        download,  # Slow to import, and not needed with a warm cache.
    )

    releases: dict[Version, dict[str, DistributionPackage]] = {}
    for package in download.list_packages(project):
        with suppress(ValueError):
            version = Version(package.version or "")
            for kind in (None, *ARCHITECTURES):
                if Artifact(project, str(version), "", kind).is_named(package.filename):
                    _add(releases.setdefault(version, {}), kind, package)
    remember(
        project,
        {
            str(version): {
                k: p.digests["sha256"] for k, p in files.items() if "sha256" in p.digests
            }
            for version, files in releases.items()
        },
    )
    return releases


def _add(
    files: "dict[str, DistributionPackage]", architecture: str | None, new: "DistributionPackage"
) -> None:
    """Add a file to those of its release. Of several builds of a wheel, keep the first and last."""
    if architecture is None or architecture not in files:
        files.setdefault(architecture or _SOURCE, new)
        return
    last = files[architecture]
    builds = [files.get(_FIRST[architecture], last), last, new]
    first, last = (pick(builds, key=_build_tag) for pick in (min, max))
    if first is not last:
        files[_FIRST[architecture]], files[architecture] = first, last


def _build_tag(wheel: "DistributionPackage") -> BuildTag:
    return parse_wheel_filename(wheel.filename)[2]


def known(project: str) -> dict[str, Checksums]:
    """Return the checksums that the cache has, by version."""
    file = storage.cache("releases") / f"{project}.json"
    return records.read_cached(file, dict[str, Checksums]) or {}


def remember(project: str, releases: dict[str, Checksums]) -> None:
    file = storage.cache("releases") / f"{project}.json"
    with storage.locked(file):
        cached = known(project)
        cached |= {version: cached.get(version, {}) | new for version, new in releases.items()}
        records.write(file, cached)
