"""A wheel that this toolkit has built."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import records
from vllm_fork.build import manifest, version
from vllm_fork.errors import ForkError
from vllm_fork.patchset.fork import Patchset


@dataclass(frozen=True)
class BuiltWheel:
    """A wheel of ours, as its manifest describes it."""

    path: Path
    version: str
    digest: str
    mode: str

    def require_from(self, patchset: Patchset) -> None:
        """Raise unless the wheel was built from this patchset."""
        if self.digest != version.digest(patchset, self.mode):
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
    return BuiltWheel(path, record.version, record.digest, record.build.mode)


def current(patchset: Patchset, folder: Path, architecture: str) -> BuiltWheel | None:
    """Return the wheel in a folder that was built from this patchset, in whichever mode."""
    for path in sorted(folder.glob(f"*_{architecture}.whl")):
        if version.in_file_name(path.name, patchset.config.label):
            found = read(path)
            if found.digest == version.digest(patchset, found.mode):
                return found
    return None
