"""Bring an environment's installs up to date with the patchset, without writing a wheel."""

import os
import zlib
from collections.abc import Container, Sequence
from pathlib import Path

from vllm_fork.build.installer import changes, install, launchers, metadata, transaction
from vllm_fork.build.installer.changes import Changes
from vllm_fork.build.installer.errors import Refusal
from vllm_fork.build.installer.install import Install, Row
from vllm_fork.build.installer.transaction import File
from vllm_fork.build.splice import Splice

_ADDED_BY_UV = ("INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json")


def plan(site: Path, python: Path, splices: Sequence[Splice], is_ours: bool) -> Changes | None:
    """Return what would make the installs those of these wheels, or None if that takes uv.

    It does when the requirements have changed, or an install is damaged. Unless the install
    `is_ours`, it came from a wheel whose `RECORD` proves nothing, and so every file is read.
    """
    recover(site)
    names = [splice.name for splice in splices]
    files: Changes = {}
    try:
        for splice in splices:
            installed = install.load(site, splice.name)
            # An installer spreads the files of `.data` over the environment.
            tops = {path.partition("/")[0] for path in (*splice.keep, *splice.new)}
            if installed is None or any(top.endswith(".data") for top in tops):
                return None
            target = _target(installed, splice, is_ours)
            if _requirements(installed, names) != _requirements(target, names):
                return None
            launchers.update(installed, target, python, python.parent)
            files |= changes.between(installed, target)
        changes.require_writable(site, files)
    except (Refusal, FileNotFoundError):
        return None
    return files


def commit(site: Path, files: Changes) -> None:
    """Make all of a plan's changes, or none."""
    with transaction.locked(site):
        transaction.commit(site, files)


def recover(site: Path) -> None:
    """Roll back an update that was killed."""
    if (site / transaction.WORK).exists():
        with transaction.locked(site):
            pass


def _requirements(distribution: Install, but: Container[str]) -> list[str]:
    listed = metadata.requirements(distribution.read_info("METADATA"))
    return [text for text in listed if metadata.required_name(text) not in but]


def _target(installed: Install, splice: Splice, is_ours: bool) -> Install:
    """Return what an install becomes. Files that were edited in it are put back too."""
    target = installed.renamed(splice.version)
    record = target.info("RECORD")
    rows = install.parse_record(splice.new[record].content)
    for path in target.rows.keys() - rows.keys() - set(map(target.info, _ADDED_BY_UV)):
        if install.is_packaged(path) or path.startswith(target.info("")):
            target.remove(path)
    for path, file in splice.new.items():
        if path != record:
            target.put(path, File(file.content, file.executable))
    installed_at = (installed.site / installed.info("RECORD")).stat().st_mtime
    for path in splice.keep:
        executable = splice.base.is_executable(path)
        is_intact = _is_untouched(installed, path, rows.get(path), executable, installed_at)
        if is_intact and not is_ours:
            content = (installed.site / path).read_bytes()
            is_intact = zlib.crc32(content) == splice.base.members[path].CRC
        if not is_intact:
            target.put(path, File(splice.base.read(path), executable))
    return target


def _is_untouched(
    installed: Install, path: str, row: Row | None, executable: bool, installed_at: float
) -> bool:
    """Whether a file is as the official wheel has it. Like git, this goes by its status."""
    if row is None or installed.rows.get(path) != row:
        return False
    try:
        status = os.stat(f"{installed.site}/{path}")
    except (FileNotFoundError, NotADirectoryError):
        return False
    is_alike = str(status.st_size) == row.size and bool(status.st_mode & 0o100) == executable
    return is_alike and status.st_mtime <= installed_at
