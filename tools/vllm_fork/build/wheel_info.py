"""A wheel that this toolkit has built."""

import zipfile
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from vllm_fork import records
from vllm_fork.build import manifest, official, version
from vllm_fork.build.manifest import PackageWheel
from vllm_fork.build.provenance import Stamps
from vllm_fork.errors import ForkError
from vllm_fork.package_index.artifact import Artifact
from vllm_fork.patchset.config import ANY, VLLM, PinSummary
from vllm_fork.patchset.fork import Patchset
from vllm_fork.patchset.parked import ParkedSummary
from vllm_fork.patchset.variant import Variant


@dataclass(frozen=True)
class BuiltWheel:
    """A wheel of ours, as its manifest describes it."""

    path: Path
    version: str
    digest: str
    mode: str
    vllm: PinSummary
    """The vLLM that it was built for."""
    features: list[str]
    patches: dict[str, list[str]]
    """The names of the patches that it has, by series."""
    parked: dict[str, list[ParkedSummary]]
    stamps: Stamps | None
    variant: Variant | None
    """None for the default wheel."""
    packages: dict[str, PackageWheel]
    """The wheels of other packages that it requires, which lie beside it."""

    @property
    def paths(self) -> list[Path]:
        """This wheel, and those that it requires."""
        return [self.path, *(self.path.with_name(other.file) for other in self.packages.values())]

    @property
    def official_packages(self) -> list[Artifact]:
        """The wheels that those were spliced into."""
        bases = {name: package.official_wheel for name, package in self.packages.items()}
        return [
            Artifact(
                name,
                base.name.split("-")[1],
                base.sha256,
                official.architecture_of(base.name) or ANY,
            )
            for name, base in bases.items()
        ]

    def checked_paths(self) -> list[Path]:
        """Return `paths`, or raise unless each is the wheel that was built with this one."""
        for path, package in zip(self.paths[1:], self.packages.values(), strict=True):
            if _record_checksum(path) != package.record:
                raise ForkError(
                    f"{self.path.name} requires {path}, which is missing or has changed.",
                    "Keep the wheels of one build in one folder, or build them again.",
                )
        return self.paths

    def is_from(self, patchset: Patchset) -> bool:
        """Return whether the wheel was built from this patchset, as it is or as a variant of it."""
        if self.variant and not patchset.config.variant:
            return self.variant.patchset == version.digest(patchset)
        return self.digest == version.digest(patchset, self.mode)

    def require_from(self, patchset: Patchset) -> None:
        """Raise unless the wheel was built from this patchset."""
        if not self.is_from(patchset):
            raise ForkError(
                f"{self.path.name} was not built from the patchset as it is now.",
                "Build it again, or go back to the commit that it was built from.",
            )


def read(path: Path) -> BuiltWheel:
    """Read the manifest of the wheel at `path`."""
    if version.is_of_package(path.name, r"\w+"):
        raise ForkError(f"{path.name} is not vLLM's wheel.", "Name that one, which requires this.")
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (n for n in archive.namelist() if n.endswith(f"-info/{manifest.MANIFEST}"))
            raw = archive.read(name)
    except (zipfile.BadZipFile, ValueError):
        raise ForkError(f"{path} is not a wheel that `vllm-fork build` made.") from None
    remedy = "Upgrade vllm-fork, or build the wheel again."
    record = records.decode(raw, manifest.Manifest, f"{manifest.MANIFEST} in {path}", remedy)
    return BuiltWheel(
        path=path,
        version=record.version,
        digest=record.digest,
        mode=record.build.mode,
        vllm=record.pins[VLLM],
        features=record.features or [],
        patches={name: [p["name"] for p in series] for name, series in record.series.items()},
        parked=record.parked or {},
        stamps=record.stamps or None,
        variant=record.variant or None,
        packages=record.packages or {},
    )


def _record_checksum(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            record = "-".join(path.name.split("-")[:2]) + ".dist-info/RECORD"
            return sha256(archive.read(record)).hexdigest()
    except (FileNotFoundError, KeyError, zipfile.BadZipFile):
        return None


def built_from(patchset: Patchset, folder: Path) -> list[BuiltWheel]:
    """Return a folder's wheels of this patchset, of every architecture, mode and variant."""
    label = patchset.config.label
    wheels = (read(p) for p in sorted(folder.glob("*.whl")) if version.in_file_name(p.name, label))
    return [wheel for wheel in wheels if wheel.is_from(patchset)]


def current(patchset: Patchset, folder: Path, architecture: str) -> BuiltWheel | None:
    """Return the wheel in a folder that this very patchset builds, in whichever mode."""
    for wheel in built_from(patchset, folder):
        if wheel.variant == patchset.config.variant and wheel.path.stem.endswith(architecture):
            return wheel if all(path.exists() for path in wheel.paths) else None
    return None
