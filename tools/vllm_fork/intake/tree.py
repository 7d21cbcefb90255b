"""The source tree in which a foreign patch's paths are looked up."""

import re
from dataclasses import dataclass

from vllm_fork.filetree import is_inside_tree
from vllm_fork.git import Repository


@dataclass(frozen=True)
class Tree:
    repository: Repository
    id: str
    package: str
    """The folder of the project's Python package."""

    def has(self, path: str) -> bool:
        return self.repository.find(f"{self.id}:{path}") is not None

    def has_here_or_in_package(self, path: str) -> bool:
        return is_inside_tree(path) and (self.has(path) or self.has(f"{self.package}/{path}"))

    def count_folders(self, path: str) -> int:
        """Return how many of the folders on a path exist."""
        return sum(self.has(path[: slash.start()]) for slash in re.finditer("/", path))

    def read(self, path: str) -> bytes | None:
        return self.repository.read(self.id, path)
