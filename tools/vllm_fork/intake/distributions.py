"""Which installed distribution each file of a site-packages belongs to."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name


@dataclass(frozen=True, order=True)
class Distribution:
    name: str
    """In its normal form, such as `flashinfer-python`."""
    version: str


class Owners:
    """What the `RECORD` files said when this was made."""

    def __init__(self, site_packages: Path) -> None:
        self._by_path: dict[str, set[Distribution]] = defaultdict(set)
        for installed in metadata.distributions(path=[str(site_packages)]):
            distribution = Distribution(canonicalize_name(installed.name), installed.version)
            for file in installed.files or []:
                for path in (file, *file.parents[:-1]):
                    self._by_path[str(path)].add(distribution)

    def find(self, path: str) -> Distribution | None:
        """A new file belongs to the one distribution that has files in its nearest folder."""
        while path and path not in self._by_path:
            path = posixpath.dirname(path)
        owners = self._by_path.get(path, set())
        return min(owners) if len(owners) == 1 else None

    def group(self, paths: Iterable[str]) -> dict[Distribution | None, list[str]]:
        """Return the paths of each distribution. None has those that belong to none."""
        groups = defaultdict(list)
        for path in paths:
            groups[self.find(path)].append(path)
        return dict(groups)
