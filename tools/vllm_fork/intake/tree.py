"""The source tree in which a foreign patch's paths are looked up."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_fork.build import flashinfer
from vllm_fork.filetree import is_inside_tree
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.sync import packages


@dataclass(frozen=True)
class Tree:
    repository: Repository
    id: str
    package: str
    """The folder of the project's Python package."""
    folders: tuple[str, ...]
    """Those from which a patch's paths may start, besides the top."""
    is_origin: bool
    """Whether the patch is known to write its paths from the top of this tree."""

    @classmethod
    def of(cls, repository: Repository, tree: str, pin: Pin, is_origin: bool = False) -> "Tree":
        package = packages.main_folder(repository, pin)
        has_data = pin.name == flashinfer.NAME and repository.find(f"{tree}:{flashinfer.SOURCES}")
        folders = (package, flashinfer.SOURCES) if has_data else (package,)
        return cls(repository, tree, package, folders, is_origin)

    def has(self, path: str) -> bool:
        return self.repository.find(f"{self.id}:{path}") is not None

    def has_here_or_in_package(self, path: str) -> bool:
        paths = (path, *(f"{folder}/{path}" for folder in self.folders))
        return is_inside_tree(path) and any(map(self.has, paths))

    def count_folders(self, path: str) -> int:
        """Return how many of the folders on a path exist."""
        return sum(self.has(path[: slash.start()]) for slash in re.finditer("/", path))

    def read(self, path: str) -> bytes | None:
        return self.repository.read(self.id, path)


def file_id(path: Path) -> str:
    """Return the id that git gives a file, without holding it in memory."""
    digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def blob_id(content: bytes) -> str:
    """Return the id that git gives a file with this content."""
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()
