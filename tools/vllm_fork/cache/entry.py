"""An entry of the cache: its size, its last use, and the locks of the commands that use it."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vllm_fork import storage


@dataclass(frozen=True)
class Size:
    """Bytes on disk. In a sum, a file with several hard links counts once."""

    own: int = 0
    """Those that a removal frees."""
    linked: Mapping[int, int] = field(default_factory=dict)
    """Those of each file that has another hard link, by its inode."""

    @property
    def shared(self) -> int:
        return sum(self.linked.values())

    @property
    def total(self) -> int:
        return self.own + self.shared

    @classmethod
    def sum(cls, sizes: Iterable["Size"]) -> "Size":
        unshared = 0
        linked: dict[int, int] = {}
        for size in sizes:
            unshared += size.own
            linked.update(size.linked)
        return cls(unshared, linked)


@dataclass(frozen=True)
class Entry:
    """A file or folder that is removed as a whole, or a ref of the store."""

    path: Path
    description: str
    last_used: float
    locks: tuple[Path, ...]
    """The files that its users lock, in the order in which they do."""
    ids: frozenset[str] = frozenset()
    """The checksums and commits by which a fork may name it."""

    @property
    def name(self) -> str:
        return self.path.relative_to(storage.cache_root()).as_posix()

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]

    def measure(self) -> Size:
        return measure(self.path)


def is_draft(path: Path) -> bool:
    """Return whether a path is a draft of `storage.staged`, or an entry that is being removed."""
    return path.match(".*.*.partial")


def locks_of(path: Path) -> tuple[Path, ...]:
    """Return the files that `storage.hold` and `storage.locked` lock. A draft has its target's."""
    if is_draft(path):
        return (storage.lock_file(path.with_name(path.name[1:].rsplit(".", 2)[0])),)
    return storage.hold_file(path), storage.lock_file(path)


def last_use(path: Path) -> float:
    """Return when an entry was last held, renewed or written."""
    return max(modified(storage.hold_file(path)), modified(path))


def modified(path: Path) -> float:
    """Return when a path was last changed, or 0 if it is absent."""
    status = _status(path)
    return status.st_mtime if status else 0


def measure(path: Path) -> Size:
    """Return the size of a file or a folder, without following a link."""
    unshared, linked = 0, {}
    for status in _statuses([str(path)]):
        if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
            linked[status.st_ino] = status.st_blocks * 512
        else:
            unshared += status.st_blocks * 512
    return Size(unshared, linked)


def list_folder(folder: Path) -> list[Path]:
    """Return what is in a folder, and nothing for a file or for a folder that is absent."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _statuses(paths: Iterable[str]) -> Iterator[os.stat_result]:
    for path in paths:
        with suppress(OSError):  # A command may be changing it.
            status = os.lstat(path)
            yield status
            if stat.S_ISDIR(status.st_mode):
                yield from _statuses(f"{path}/{name}" for name in os.listdir(path))


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
