"""Copies of what a command overwrites or discards, which may never have been committed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from vllm_fork import console, storage
from vllm_fork.git import Repository
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.series import LISTING


def keep_files(fork: Fork, paths: Iterable[str]) -> None:
    """Copy those of the patchset's files that exist. An earlier copy gets another name."""
    folder = fork.state / "replaced"
    existing = [path for path in paths if (fork.patchset / path).is_file()]
    for path in existing:
        copy, content = folder / path, (fork.patchset / path).read_bytes()
        if copy.is_file() and (earlier := copy.read_bytes()) != content:
            copy.replace(copy.with_name(f"{_checksum(earlier)}-{copy.name[-200:]}"))
        storage.write(copy, content)
    if any(Path(path).name != LISTING for path in existing):
        console.say(f"Copies of the files that this replaces are in {_shown(fork, folder)}.")


def keep_diff(fork: Fork, title: str, diff: bytes) -> None:
    """Store a person's edits, and say where."""
    _keep(fork, "your edits", f"{title[:100]}-{_checksum(diff)}.diff", diff)


def keep_file(fork: Fork, path: Path) -> None:
    """Copy a file from outside the patchset, and say where."""
    content = path.read_bytes()
    _keep(fork, path.name, f"{_checksum(content)}-{path.name}", content)


def _keep(fork: Fork, what: str, name: str, content: bytes) -> None:
    file = fork.state / "discarded" / name
    storage.write(file, content)
    console.say(f"A copy of {what} is in {_shown(fork, file)}.")


def edited_trees(repository: Repository) -> list[str]:
    """Return the trees of a checkout's files and, unless that has conflicts, of its index."""
    copy = repository.git_dir / "vllm-fork-index"
    env = {"GIT_INDEX_FILE": str(copy)}
    index = repository.git_dir / "index"
    try:
        if index.exists():
            copy.write_bytes(index.read_bytes())
            os.utime(copy, ns=(index.stat().st_atime_ns, index.stat().st_mtime_ns))
        trees = (
            []
            if repository.run("ls-files", "--unmerged")
            else [repository.text("write-tree", env=env)]
        )
        repository.run("add", "--all", env=env)
        return list(dict.fromkeys([repository.text("write-tree", env=env), *trees]))
    finally:
        copy.unlink(missing_ok=True)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _shown(fork: Fork, path: Path) -> Path:
    return path.relative_to(fork.root) if path.is_relative_to(fork.root) else path
