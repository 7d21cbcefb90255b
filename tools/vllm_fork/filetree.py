"""Files by relative path: reading a folder of them, and which paths are safe to write."""

import fnmatch
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_fork.errors import ForkError

_LITTER = ("__pycache__", ".*_cache", "*.py[co]", ".DS_Store", ".*.sw?", "*~", ".#*", "#*#")


@dataclass(frozen=True)
class File:
    content: bytes
    executable: bool = False


def read_folder(folder: Path) -> dict[str, File]:
    """Return the files under `folder` by relative path, without caches and editors' backups."""
    return dict(sorted(_walk(folder, ""))) if folder.is_dir() else {}


def is_leftover(path: str) -> bool:
    """Return whether an editor, `patch` or Python left this file behind."""
    *folders, name = path.split("/")
    patterns = (*_LITTER, "*.bak", "*.orig", "*.rej")
    return "__pycache__" in folders or any(fnmatch.fnmatchcase(name, each) for each in patterns)


def is_inside_tree(path: str) -> bool:
    """Return whether a relative path stays inside its tree, and out of `.git`."""
    return all(part.lower() not in ("", ".", "..", ".git") for part in path.split("/"))


def _walk(folder: Path, prefix: str) -> Iterator[tuple[str, File]]:
    for path in folder.iterdir():
        if any(fnmatch.fnmatchcase(path.name, pattern) for pattern in _LITTER):
            continue
        mode = path.lstat().st_mode
        if stat.S_ISDIR(mode):
            yield from _walk(path, f"{prefix}{path.name}/")
        elif stat.S_ISREG(mode):
            yield prefix + path.name, File(path.read_bytes(), bool(mode & stat.S_IXUSR))
        else:
            raise ForkError(
                f"{path} is a link or a special file, which a wheel cannot hold.",
                "Replace it with an ordinary file.",
            )
