"""A release file that a pin names, and its verified copy in the cache."""

from dataclasses import dataclass
from pathlib import Path

from packaging.utils import (
    InvalidSdistFilename,
    InvalidWheelFilename,
    parse_sdist_filename,
    parse_wheel_filename,
)
from packaging.version import Version

from vllm_fork import console, storage


@dataclass(frozen=True)
class Artifact:
    project: str
    version: str
    sha256: str
    architecture: str | None = None
    """Of a wheel. None stands for the source archive."""

    def __str__(self) -> str:
        kind = f"{self.architecture} wheel" if self.architecture else "source archive"
        kind = kind.removeprefix("any ")
        return f"the {kind} of {self.project} {self.version}"

    def is_named(self, filename: str) -> bool:
        """Return whether a file on the index is this artifact, by its name."""
        try:
            if self.architecture:
                _, version, _, tags = parse_wheel_filename(filename)
                fits = any(f"_{tag.platform}".endswith(f"_{self.architecture}") for tag in tags)
            else:
                version, fits = parse_sdist_filename(filename)[1], filename.endswith(".tar.gz")
        except (InvalidSdistFilename, InvalidWheelFilename):
            return False
        return fits and version == Version(self.version) and "/" not in filename

    def ensure_downloaded(self) -> Path:
        """Download the file unless the cache has an intact copy, and return its path."""
        folder = storage.hold(storage.cache("downloads") / self.sha256)
        with storage.locked(folder):
            for cached in folder.glob("[!.]*"):
                if self.is_named(cached.name):
                    if storage.sha256_of(cached) == self.sha256:
                        return cached
                    console.warn(f"the cached {cached.name} is damaged; downloading it again.")

            from vllm_fork.package_index import download  # Slow to import, and rarely needed.

            return download.fetch(self, folder)
