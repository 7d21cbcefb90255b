"""The cache folder, locks, and writes that appear whole or not at all.

An entry of the cache is a file or a folder, such as `downloads/SHA256`. `cache prune` removes
entries that have gone unused, so a command says which ones it uses: with `hold` for a folder, and
with `renew` for a small file that it reads in one go.
"""

import fcntl
import glob
import hashlib
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from vllm_fork import console

_holds: dict[Path, int] = {}
_locks: set[tuple[int, Path]] = set()
"""Each thread with each lock that it has, so that it can ask for one again."""


def cache_root() -> Path:
    """Return the cache's folder, which may not exist yet."""
    return platformdirs.user_cache_path("vllm-fork").absolute()


def cache(*parts: str) -> Path:
    """Create a folder in the user's cache if need be, and return it.

    With a kind and a name, that folder is an entry, and is held.
    """
    if len(parts) > 1:
        hold(cache_root().joinpath(*parts[:2]))
    folder = cache_root().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def hold(entry: Path) -> Path:
    """Keep `cache prune` from an entry until this process ends, record the use, and return it.

    Call this before looking whether the entry is there.
    """
    file = hold_file(entry)
    if file not in _holds:
        _holds[file] = open_lock(file, fcntl.LOCK_SH)
    os.utime(_holds[file])
    return entry


def renew(file: Path) -> bool:
    """Record the use of an entry that is one file, and return whether it is there."""
    with suppress(OSError):  # It may be another user's.
        os.utime(file)
    return file.exists()


def note_fork(root: Path) -> None:
    """Tell `cache prune` of a fork, whose work under way may need entries for a long time."""
    note = cache("forks") / key(str(root))
    if not renew(note):
        with locked(note):
            write(note, os.fsencode(root))


def hold_file(entry: Path) -> Path:
    """Return the file that an entry's users lock together. Its time is that of the last use."""
    return cache_root() / "locks" / f"{key(str(entry.relative_to(cache_root())))}.held"


def lock_file(subject: Path) -> Path:
    """Return the file that `locked` locks."""
    return cache_root() / "locks" / key(str(subject.resolve()))


def open_lock(file: Path, operation: int) -> int:
    """Lock a file with `flock`, and return the descriptor. Whoever has it alone may delete it."""
    while True:
        file.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, operation)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), file.stat()):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def key(*parts: object) -> str:
    """Return a short name for the cache entry that `parts` determine."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(subject: Path) -> Iterator[None]:
    """Keep this cache's other users away from `subject`, which may be read-only or absent."""
    with _exclusive(lock_file(subject), open_lock, subject):
        yield


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Lock a folder itself, which holds between users too. It may be read-only."""
    with _exclusive(folder.resolve(), _open_folder, folder):
        yield


def _open_folder(folder: Path, operation: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


@contextmanager
def _exclusive(file: Path, acquire: Callable[[Path, int], int], subject: Path) -> Iterator[None]:
    owner = (threading.get_ident(), file)
    if owner in _locks:
        yield
        return
    try:
        descriptor = acquire(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        console.say(f"Waiting for another vllm-fork that is using {subject}")
        descriptor = acquire(file, fcntl.LOCK_EX)
    try:
        _locks.add(owner)
        yield
    finally:
        _locks.discard(owner)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may still have the descriptor.
        os.close(descriptor)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path for a file or folder that takes the place of `target` if all goes well.

    The caller holds a lock on `target`, so any other draft was left by a killed process.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        remove(abandoned)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        yield draft
        os.replace(draft, target)
    except OSError as error:
        error.filename = error.filename or str(target)  # A failed write names no file.
        raise
    finally:
        remove(draft)


def write(target: Path, content: bytes) -> None:
    """Write a file that appears whole or not at all."""
    with staged(target) as draft:
        draft.write_bytes(content)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
