"""The cache folder, locks, and writes that appear whole or not at all."""

import glob
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from vllm_fork import console


def cache(*parts: str) -> Path:
    """Create a folder in the user's cache if need be, and return it."""
    folder = platformdirs.user_cache_path("vllm-fork").absolute().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def key(*parts: object) -> str:
    """Return a short name for the cache entry that `parts` determine."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(subject: Path) -> Iterator[None]:
    """Keep other vllm-fork processes away from `subject`, which may be read-only or absent."""
    lock = filelock.FileLock(cache("locks") / key(str(subject.resolve())), is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        console.say(f"Waiting for another vllm-fork that is using {subject}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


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
