"""Files by relative path: reading a folder of them, and which paths are safe to write."""

import fnmatch
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_fork.errors import ForkError

_LITTER = ("__pycache__", ".*_cache", "*.py[co]", ".DS_Store", ".*.sw?", "*~", ".#*", "#*#")
MAX_FOLDER_BYTES = 2**30
MAX_SETTINGS_BYTES = 2**20


@dataclass(frozen=True)
class File:
    content: bytes
    executable: bool = False


def read_folder(folder: Path) -> dict[str, File]:
    """Return the files under `folder` by relative path, without caches and editors' backups."""
    if not folder.is_dir():
        return {}
    statuses = dict(sorted(_walk(folder, "")))
    if sum(status.st_size for status in statuses.values()) > MAX_FOLDER_BYTES:
        largest = max(statuses, key=lambda name: statuses[name].st_size)
        raise ForkError(
            f"{folder} is larger than the limit of {MAX_FOLDER_BYTES >> 20} MiB.",
            f"Its largest file is {largest}. Move what does not belong there.",
        )
    return {
        name: File((folder / name).read_bytes(), bool(status.st_mode & stat.S_IXUSR))
        for name, status in statuses.items()
    }


def read_at_most(path: Path, limit: int = MAX_SETTINGS_BYTES) -> bytes:
    """Return a file's content, or refuse it by name without reading it all."""
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ForkError(f"{path} is larger than the limit of {limit >> 20} MiB.")
    return content


def is_leftover(path: str) -> bool:
    """Return whether an editor, `patch` or Python left this file behind."""
    *folders, name = path.split("/")
    patterns = (*_LITTER, "*.bak", "*.orig", "*.rej")
    return "__pycache__" in folders or any(
        fnmatch.fnmatchcase(name, pattern) for pattern in patterns
    )


def is_inside_tree(path: str) -> bool:
    """Return whether a relative path stays inside its tree, and out of `.git`."""
    return all(part.lower() not in ("", ".", "..", ".git") for part in path.split("/"))


def _walk(folder: Path, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
    for path in folder.iterdir():
        if any(fnmatch.fnmatchcase(path.name, pattern) for pattern in _LITTER):
            continue
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(path, f"{prefix}{path.name}/")
        elif stat.S_ISREG(status.st_mode):
            yield prefix + path.name, status
        else:
            raise ForkError(
                f"{path} is a link or a special file, which a wheel cannot hold.",
                "Replace it with an ordinary file.",
            )
