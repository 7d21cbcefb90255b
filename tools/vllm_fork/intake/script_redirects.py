"""Give a script scratch places for the writes that were blocked in its last run."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_fork.confinement import job
from vllm_fork.intake.scratch_install import SITE_NAMES, WORD_START, ScratchInstall
from vllm_fork.text import encode

_TMP = Path("/tmp")
_IN_TMP = re.compile(rf"(?m){WORD_START}/tmp(?![\w.-])(?=(/(?P<name>[\w.+-]*))?)")


@dataclass(frozen=True)
class Redirects:
    packages: frozenset[Path] = frozenset()
    """Packages of real installs, over which those of the scratch install are mounted."""
    folders: frozenset[Path] = frozenset()
    """The script's own folder, or the one it runs in, of which it gets a copy."""
    has_own_tmp: bool = False
    stale_tmp_files: frozenset[Path] = frozenset()
    """Files in the real /tmp that the script overwrites, such as those of an earlier run."""

    def extend(
        self, blocked: Sequence[Path], scratch: ScratchInstall, own_folders: Sequence[Path]
    ) -> "Redirects":
        """Return these redirects, and any that would let a blocked write succeed."""
        packages, in_tmp = set(), set()
        folders: set[Path] = set()
        for path in blocked:
            if package := package_of(path):
                is_in_scratch = package.is_dir() and (scratch.site_packages / package.name).is_dir()
                if is_in_scratch and job.can_mount():
                    packages.add(package)
                continue
            if _TMP in (path, path.parent):
                in_tmp.add(path)
            folders.update(folder for folder in own_folders if path.is_relative_to(folder))
        return Redirects(
            self.packages | packages,
            self.folders | folders,
            self.has_own_tmp or bool(in_tmp),
            self.stale_tmp_files | {path for path in in_tmp if path.is_file()},
        )

    def mounts(self, scratch: ScratchInstall) -> dict[str, str]:
        return {str(real): str(scratch.site_packages / real.name) for real in sorted(self.packages)}

    def apply(self, text: str, scratch: ScratchInstall) -> str:
        """Return text whose paths lead to the scratch folders. What is in /tmp stays readable."""

        def move(match: re.Match[str]) -> str:
            path = _TMP / (match["name"] or "")
            if path != _TMP and os.path.lexists(path) and path not in self.stale_tmp_files:
                return match[0]
            return match["lead"] + str(scratch.tmp)

        return scratch.redirect(_IN_TMP.sub(move, text) if self.has_own_tmp else text)

    def restore_tmp(self, file: Path, scratch: ScratchInstall, scripts: Collection[bytes]) -> None:
        """Code that the script has added may name /tmp too, and means the real one.

        A mere copy of one of the rewritten `scripts` is left, since its original will be taken.
        """
        if self.has_own_tmp and file.is_file():
            content, moved = file.read_bytes(), encode(str(scratch.tmp))
            if moved in content and content not in scripts:
                file.write_bytes(content.replace(moved, bytes(_TMP)))


def package_of(path: Path) -> Path | None:
    """Return the entry of a site-packages that holds a path."""
    return next((part for part in (path, *path.parents) if part.parent.name in SITE_NAMES), None)
