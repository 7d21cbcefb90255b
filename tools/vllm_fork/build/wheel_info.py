"""A wheel that this toolkit has built."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import records
from vllm_fork.build import manifest, version
from vllm_fork.build.provenance import Stamps
from vllm_fork.errors import ForkError
from vllm_fork.patchset.config import VLLM, PinSummary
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
    )


def built_from(patchset: Patchset, folder: Path) -> list[BuiltWheel]:
    """Return a folder's wheels of this patchset, of every architecture, mode and variant."""
    label = patchset.config.label
    wheels = (read(p) for p in sorted(folder.glob("*.whl")) if version.in_file_name(p.name, label))
    return [wheel for wheel in wheels if wheel.is_from(patchset)]


def current(patchset: Patchset, folder: Path, architecture: str) -> BuiltWheel | None:
    """Return the wheel in a folder that this very patchset builds, in whichever mode."""
    for wheel in built_from(patchset, folder):
        if wheel.variant == patchset.config.variant and wheel.path.stem.endswith(architecture):
            return wheel
    return None
