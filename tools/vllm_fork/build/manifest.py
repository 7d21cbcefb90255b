"""What the wheel says about itself: a manifest for programs, and a notice for people."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Literal, TypedDict

from msgspec import UNSET, UnsetType

from vllm_fork import records
from vllm_fork.build import version
from vllm_fork.build.installer.install import MANIFEST as MANIFEST
from vllm_fork.build.official import OfficialWheel
from vllm_fork.build.provenance import Stamps
from vllm_fork.build.splice import Splice
from vllm_fork.patchset.config import PinSummary
from vllm_fork.patchset.fork import Patchset
from vllm_fork.patchset.parked import ParkedSummary
from vllm_fork.patchset.patch import Patch
from vllm_fork.patchset.variant import Variant, WheelId
from vllm_fork.series.stack import Stack
from vllm_fork.text import encode

NOTICE = "NOTICE"


class PatchSummary(TypedDict):
    """A patch as `status` and the manifest show it."""

    name: str
    sha256: str
    subject: str
    upstream_status: str | None
    files: list[str]
    added: int
    removed: int


@dataclass(frozen=True)
class Build:
    mode: str
    format: int


@dataclass(frozen=True)
class PackageWheel:
    """The wheel of another package, which vLLM's requires."""

    file: str
    version: str
    record: str
    """The sha256 of its `RECORD`, and so of all its files."""
    official_wheel: WheelId


@dataclass(frozen=True)
class Manifest:
    """`fork-manifest.json`. The order of its fields is part of the wheel's bytes.

    So an optional field is left out where it has nothing to say, and a patchset that makes no use
    of it keeps its wheel.
    """

    format: Literal[1, 2]
    """It is 2 only with `packages`, which a reader of format 1 would overlook."""
    version: str
    digest: str
    build: Build
    official_wheel: WheelId | None
    pins: dict[str, PinSummary]
    series: dict[str, list[PatchSummary]]
    overlay: list[str]
    features: list[str] | UnsetType = UNSET
    parked: dict[str, list[ParkedSummary]] | UnsetType = UNSET
    stamps: Stamps | UnsetType = UNSET
    variant: Variant | UnsetType = UNSET
    packages: dict[str, PackageWheel] | UnsetType = UNSET


def describe_patch(patch: Patch) -> PatchSummary:
    """Return the facts about a patch that `status` and the manifest show."""
    return {
        "name": patch.name,
        "sha256": patch.sha256,
        "subject": patch.description.subject,
        "upstream_status": patch.description.upstream_status,
        "files": patch.paths,
        "added": sum(file.added for file in patch.files),
        "removed": sum(file.removed for file in patch.files),
    }


def describe_parked(patchset: Patchset) -> dict[str, list[ParkedSummary]]:
    """Return the parked patches by series, as a wheel and a release show them."""
    parked: dict[str, list[ParkedSummary]] = {}
    for name, series in patchset.series.items():
        for patch in series.parked:
            summary = patch.describe()
            summary["pin"] = patch.pin.describe_publicly()
            parked.setdefault(name, []).append(summary)
    return parked


def manifest(
    patchset: Patchset,
    wheel_version: str,
    mode: str,
    wheel: OfficialWheel,
    stamps: Stamps | None,
    packages: Sequence[Splice],
) -> bytes:
    """Return the bytes of `fork-manifest.json`."""
    record = Manifest(
        format=2 if packages else 1,
        version=wheel_version,
        digest=version.digest(patchset, mode),
        build=Build(mode, version.FORMAT),
        official_wheel=WheelId(wheel.path.name, wheel.sha256) if wheel.sha256 else None,
        pins={name: pin.describe_publicly() for name, pin in patchset.config.pins.items()},
        series={
            name: [describe_patch(patch) for patch in series.patches]
            for name, series in patchset.series.items()
        },
        overlay=list(patchset.overlay),
        features=sorted(patchset.config.features) or UNSET,
        parked=describe_parked(patchset) or UNSET,
        stamps=stamps or UNSET,
        variant=patchset.config.variant or UNSET,
        packages={package.name: _describe_package(package) for package in packages} or UNSET,
    )
    return records.encode(record, indent=2) + b"\n"


def of_package(stack: Stack, wheel_version: str, wheel: OfficialWheel) -> bytes:
    """Return the bytes of `fork-manifest.json` in another package's wheel."""
    name = stack.pin.name
    record = {
        "format": 2,
        "version": wheel_version,
        "official_wheel": WheelId(wheel.path.name, wheel.sha256 or ""),
        "pins": {name: stack.pin.describe_publicly()},
        "series": {name: [describe_patch(patch) for patch in stack.series.patches]},
    }
    return records.encode(record, indent=2) + b"\n"


def _describe_package(package: Splice) -> PackageWheel:
    base = WheelId(package.base.path.name, package.base.sha256 or "")
    return PackageWheel(
        package.file_name, package.version, sha256(package.record).hexdigest(), base
    )


def notice(patchset: Patchset, wheel_version: str) -> bytes:
    """Return the statement of changes that section 4(b) of the Apache License asks for."""
    lines = [f"vllm {wheel_version} is a modified vLLM, not a release of the vLLM project."]
    for name, pin in patchset.config.pins.items():
        if pin.is_package:
            continue
        if pin.vendor:
            left_out = "".join(f", without {path}" for path in pin.vendor.exclude)
            lines += ["", f"{pin.vendor.into} is a copy of {pin}{left_out}."]
            lines.append(f"Its licence is in {name}/, beside this file.")
        if patches := patchset.series[name].patches:
            lines += ["", f"These files of {pin} were modified:"]
        for patch in patches:
            lines += ["", f"  {patch.description.subject}", *(f"    {p}" for p in patch.paths)]
    if patchset.overlay:
        lines += ["", "These files were added:", "", *(f"    {path}" for path in patchset.overlay)]
    return encode("\n".join(lines) + "\n")
