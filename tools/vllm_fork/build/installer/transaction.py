"""Write and remove many files of an install, all or none.

The new files, and copies of the old ones, are first written to a work folder. Then a journal is
written, the files are renamed into place, and the journal is deleted. While it exists, recovery
puts the old files back. A `.pth` file has every Python of the environment recover as it starts, so
after a kill nothing imports a mixture. For that, this module imports none of its siblings.

No file is opened for writing where it is installed, since it may be a link into uv's cache. No
folder is renamed, since a container's overlay file system cannot do that.
"""

import fcntl
import hashlib
import json
import os
import pkgutil
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

WORK = ".vllm-delta"
_HOOK = "000-vllm-delta.pth"  # Before any other hook, which may import vLLM.
_RECOVERY = "_vllm_delta_recovery"
_JOURNAL = "journal-1.json"


class File(NamedTuple):
    content: bytes
    executable: bool = False


class RollbackFailed(OSError):
    """An install is a mixture of old and new files, until a later recovery succeeds."""


class _Step(NamedTuple):
    """A path relative to the site folder, and its checksums. None stands for no file."""

    path: str
    old: str | None
    new: str | None


@contextmanager
def locked(site: Path) -> Iterator[None]:
    """Wait for any other change to a site folder, and roll back one that was killed."""
    descriptor = os.open(site, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        _recover(site)
        yield
    finally:
        os.close(descriptor)


def commit(site: Path, changes: Mapping[Path, File | None]) -> None:
    """Write the files, and remove those that are None. The caller has locked `site`."""
    work = site / WORK
    try:
        work.mkdir()
        (work / f"{_RECOVERY}.py").write_bytes(pkgutil.get_data(__name__, "transaction.py") or b"")
        _publish(work, site / _HOOK, f"{WORK}\nimport {_RECOVERY}; {_RECOVERY}.at_startup()\n")
        steps = [_stage(site, number, *change) for number, change in enumerate(changes.items())]
        _publish(work, work / _JOURNAL, json.dumps(steps))
        _remove(path for path, file in changes.items() if file is None)
        for number, (path, file) in enumerate(changes.items()):
            if file is not None:
                _move(work / f"{number}.new", path)
        (work / _JOURNAL).unlink()
    except OSError as error:
        error.filename = error.filename or str(site)  # A failed write names no file.
        raise
    finally:
        _recover(site)


def at_startup() -> None:
    """Recover from a kill. A Python that may not write to the install gets no vLLM."""
    work = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if entry != str(work)]
    try:
        with locked(work.parent):
            pass
    except RollbackFailed as error:
        sys.modules["vllm"] = None  # type: ignore[assignment]
        remedy = "vLLM cannot be imported until the install's owner has started this Python once."
        print(error, remedy, sep="\n", file=sys.stderr)


def _publish(work: Path, target: Path, text: str) -> None:
    (work / "draft").write_text(text, encoding="ascii")
    os.replace(work / "draft", target)


def _stage(site: Path, number: int, path: Path, file: File | None) -> _Step:
    old, new = _checksum(path), None
    if old:
        shutil.copy2(path, site / WORK / f"{number}.old", follow_symlinks=False)
    if file is not None:
        draft = site / WORK / f"{number}.new"
        draft.touch(0o777 if file.executable else 0o666)
        draft.write_bytes(file.content)
        new = _checksum(draft)
        if old:  # Bytecode that is cached elsewhere is told from its source by whole seconds.
            modified = max(time.time(), path.stat().st_mtime + 1)
            os.utime(draft, (modified, modified))
    return _Step(os.path.relpath(path, site), old, new)


def _recover(site: Path) -> None:
    work = site / WORK
    if (work / _JOURNAL).exists():
        try:
            _roll_back(site, [_Step(*step) for step in json.loads((work / _JOURNAL).read_bytes())])
            (work / _JOURNAL).unlink()
        except OSError as error:
            raise RollbackFailed(
                f"A change to {site} was cut short, and cannot be rolled back: {error.strerror}."
            ) from error
    with suppress(OSError):  # What remains does no harm, and the next recovery removes it.
        (site / _HOOK).unlink(missing_ok=True)
        shutil.rmtree(work)


def _roll_back(site: Path, steps: list[_Step]) -> None:
    paths = {step: Path(os.path.normpath(site / step.path)) for step in steps}
    found = {step: _checksum(path) for step, path in paths.items()}
    for step in steps:
        if found[step] not in (step.old, step.new) and not step.path.endswith(".pyc"):
            print(
                f"A change to {site} was cut short. It is not rolled back, because something else "
                f"has changed {step.path} since.",
                file=sys.stderr,
            )
            return
    _remove(paths[step] for step in steps if not step.old)
    for number, step in enumerate(steps):
        backup = site / WORK / f"{number}.old"
        if found[step] != step.old and backup.exists():
            _move(backup, paths[step])


def _checksum(path: Path) -> str | None:
    """Return what tells one state of a file from another. A patch may change its mode alone."""
    if not path.is_file():
        return None
    return f"{path.stat().st_mode & 0o100:o} {hashlib.sha256(path.read_bytes()).hexdigest()}"


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)


def _remove(paths: Iterable[Path]) -> None:
    """Remove files, and then the folders that are empty: Python would import them as packages."""
    folders: set[Path] = set()
    for path in paths:
        if path.is_file():
            path.unlink()
        folders |= {path.parent / "__pycache__", *path.parents}
    for folder in sorted(folders, reverse=True):
        if folder.is_dir() and os.access(folder, os.R_OK) and not os.listdir(folder):
            folder.rmdir()
