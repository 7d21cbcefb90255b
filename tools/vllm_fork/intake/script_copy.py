"""A copy of a script and of the files around it, for a script that cannot run where it is."""

import fnmatch
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_fork.intake.scratch_install import SITE_NAMES, Stamp

MAX_BYTES, MAX_FILES = 64 * 2**20, 5000
_NAME_OR_GLOB = re.compile(r"[\w.*+@-]*\w[\w.*+@-]*")


@dataclass
class ScriptCopy:
    """Each file lies under `root` at its real path, so relative paths keep their meaning."""

    root: Path
    too_large: list[Path] = field(default_factory=list)
    """What is only a link to its original, apart from repositories and environments."""
    _stamps: dict[Path, Stamp] = field(default_factory=dict)
    _bytes: int = 0
    _files: int = 0

    def path_of(self, original: Path) -> Path:
        return self.root / original.relative_to(os.sep)

    def create(self, folders: Sequence[Path], text: str, contents: Mapping[Path, bytes]) -> None:
        """Copy all that is in `folders`, and from the folders above them what `text` names.

        The files of `contents` get that content instead of their own.
        """
        above = [parent for folder in folders for parent in folder.parents[:-1]]
        levels = list(dict.fromkeys([*folders, *above]))
        for level in levels:
            self.path_of(level).mkdir(parents=True, exist_ok=True)
        for original, content in contents.items():
            self.path_of(original).write_bytes(content)
            shutil.copymode(original, self.path_of(original))
        words = {".git", *_NAME_OR_GLOB.findall(text)}
        globs = [word for word in words if "*" in word and ("." in word or f"/{word}" in text)]
        named, unnamed = [], []
        for entry in (entry for level in levels for entry in _list(level)):
            if entry.name in words or any(fnmatch.fnmatchcase(entry.name, g) for g in globs):
                named.append(entry)
            elif any(map(entry.is_relative_to, folders)):
                unnamed.append(entry)
        for entry in (*named, *unnamed):
            if not os.path.lexists(self.path_of(entry)):
                self._add(entry)

    def changed_originals(self) -> list[Path]:
        """Return the files whose copy the script has changed or deleted."""
        return [
            original
            for original, stamp in self._stamps.items()
            if not self.path_of(original).is_file() or Stamp.of(self.path_of(original)) != stamp
        ]

    def _add(self, entry: Path) -> None:
        """Copy an entry whole, or else link to it."""
        paths = self._take_room(entry)
        if paths is None:
            self.path_of(entry).symlink_to(entry)
            if entry.name != ".git" and not os.path.exists(entry / "pyvenv.cfg"):
                self.too_large.append(entry)
            return
        for path in paths:
            copy = self.path_of(path)
            if path.is_symlink():
                target = Path(os.path.realpath(path))
                copy.symlink_to(path.readlink() if target.is_relative_to(entry) else target)
            elif path.is_dir():
                copy.mkdir()
            elif path.is_file() and os.access(path, os.R_OK):
                shutil.copy2(path, copy)
                self._stamps[path] = Stamp.of(copy)

    def _take_room(self, entry: Path) -> list[Path] | None:
        """Return an entry's paths if they fit. An install never does: edits to it must be seen."""
        paths, size = [], self._bytes
        try:
            for path in _walk(entry):
                paths.append(path)
                size += path.lstat().st_size
                is_full = size > MAX_BYTES or self._files + len(paths) > MAX_FILES
                if is_full or path.name in SITE_NAMES or path == self.root.parent:
                    return None
        except OSError:
            return None
        self._bytes, self._files = size, self._files + len(paths)
        return paths


def _list(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if os.access(folder, os.R_OK) else []


def _walk(path: Path) -> Iterator[Path]:
    yield path
    if path.is_dir() and not path.is_symlink():
        for entry in path.iterdir():
            yield from _walk(entry)
