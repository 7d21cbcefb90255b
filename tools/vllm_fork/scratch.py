"""Temporary folders that a later command removes, if the one that made them was killed."""

import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_fork import storage

PREFIX = "vllm-fork-"
_MARK = ".vllm-fork-scratch"
"""Tells a scratch folder from a user's of a like name. It is locked while the folder is in use."""


@contextmanager
def folder() -> Iterator[Path]:
    """Yield the real path of a new folder under `$TMPDIR`."""
    remove_abandoned()
    path = Path(tempfile.mkdtemp(prefix=PREFIX)).resolve()
    draft = path / "lock"
    lock = storage.open_lock(draft, fcntl.LOCK_EX)
    try:
        draft.rename(path / _MARK)
        yield path
    finally:
        with suppress(OSError):  # The next command tries again.
            _remove(path)
        os.close(lock)


def remove_abandoned() -> None:
    """Remove this user's scratch folders that no command is using."""
    for path in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError), (path / _MARK).open("r+b") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not path.is_symlink() and path.stat().st_uid == os.geteuid():
                _remove(path)


def _remove(path: Path) -> None:
    """The mark goes last, so that a removal which is cut off can be taken up again."""
    for parent, names, _ in os.walk(path):
        for name in names:  # What ran here may have left read-only folders.
            if not Path(parent, name).is_symlink():
                Path(parent, name).chmod(stat.S_IRWXU)
    for entry in path.iterdir():
        if entry.name != _MARK:
            storage.remove(entry)
    storage.remove(path)
