"""Whether a running process is using an entry."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vllm_fork import storage


@contextmanager
def exclusive(locks: Iterable[Path], create: bool = True) -> Iterator[bool]:
    """Yield whether nobody else has any of these locks. If so, nobody can get one meanwhile."""
    with ExitStack() as opened:
        try:
            for file in locks:
                if create or file.exists():
                    opened.callback(
                        os.close, storage.open_lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    )
        except BlockingIOError:
            is_free = False
        else:
            is_free = True
        yield is_free


def is_locked(locks: Iterable[Path]) -> bool:
    """Return whether a process has one of these locks, and change nothing."""
    with exclusive(locks, create=False) as is_free:
        return not is_free


def find_busy_paths() -> set[Path]:
    """Return the paths in the cache that a process runs, has loaded or works in, and their parents.

    This finds what holds no lock, such as a server that was started with an environment's own
    Python. It needs Linux.
    """
    root = storage.cache_root()
    spellings = b"|".join(re.escape(os.fsencode(busy_path)) for busy_path in (root, root.resolve()))
    inside = re.compile(rb"(?:%b)/([^\0\n]+)" % spellings)
    busy: set[bytes] = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended, or is another user's.
            busy.update(inside.findall((process / "cmdline").read_bytes()))
            busy.update(inside.findall((process / "maps").read_bytes()))
            busy.update(inside.findall(os.fsencode((process / "cwd").readlink())))
    paths = [root / os.fsdecode(busy_path) for busy_path in busy]
    return {*paths, *(parent for path in paths for parent in path.parents)}
