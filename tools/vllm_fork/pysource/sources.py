"""The text of all Python files in a folder of a git tree. Each blob is read once in a command."""

from collections.abc import Iterable
from functools import lru_cache

from vllm_fork import git
from vllm_fork.git import Entry, Repository

_texts: dict[str, bytes] = {}


@lru_cache(maxsize=16)
def read_all(repository: Repository, tree: str, *folders: str) -> dict[str, bytes]:
    """Return the modules and stubs under some paths, by path."""
    ids = {
        path: entry.id
        for path, entry in repository.entries(tree, *folders).items()
        if path.endswith((".py", ".pyi")) and entry.mode in (git.FILE, git.EXECUTABLE)
    }
    load(repository, ids.values())
    return {path: _texts[blob] for path, blob in ids.items()}


def load(repository: Repository, blobs: Iterable[str]) -> None:
    """Read many of them at once, which is far faster than asking for each."""
    if unread := [blob for blob in blobs if blob not in _texts]:
        _texts.update(zip(unread, repository.blobs(unread), strict=True))


def read(repository: Repository, entry: Entry) -> bytes:
    """Return one of them."""
    if entry.id not in _texts:
        _texts[entry.id] = repository.content(entry)
    return _texts[entry.id]
