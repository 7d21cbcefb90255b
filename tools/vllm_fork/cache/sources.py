"""The store's entries: one ref for each upstream commit that has been imported or fetched."""

from collections.abc import Iterator
from pathlib import Path

from vllm_fork import console, git, storage
from vllm_fork.cache.entry import Entry, Size, last_use, locks_of
from vllm_fork.git import Repository
from vllm_fork.process import CommandFailed

STORE = "store.git"
_FORMAT = "--format=%(refname) %(objectname) %(*objectname) %(committeremail) %(subject)"


class _Ref(Entry):
    def measure(self) -> Size:
        """Return the size of all that it leads to, some of which other refs may lead to too."""
        repository = Repository(storage.cache_root() / STORE)
        size = repository.text_or_none("rev-list", "--objects", "--disk-usage", _ref_of(self))
        return Size(int(size or 0))


def list_entries(folder: Path) -> Iterator[Entry]:
    """Yield the store's refs. Any command that has the store open keeps all of them."""
    if not folder.exists():
        return
    try:
        yield from _list_refs(Repository(folder))
    except CommandFailed as failure:
        console.warn(f"{folder} is left as it is, since git cannot read it:{failure.tail}")


def remove(entries: list[Entry], cutoff: float) -> None:
    """Delete these refs, what only they lead to, and patched trees from before `cutoff`.

    The caller has the store to itself.
    """
    repository = Repository(storage.cache_root() / STORE)
    refs = list(map(_ref_of, entries))
    for stale in (*refs, "packed-refs", "shallow"):  # Left by a process that was killed.
        (repository.git_dir / f"{stale}.lock").unlink(missing_ok=True)
    if refs:
        commands = "".join(f"delete {ref}\n" for ref in refs)
        repository.run("update-ref", "--stdin", stdin=commands.encode())
        # A search for deltas would be slow, and would make every later read slower.
        repository.run("repack", "-adnq", "--window=0", "--no-write-bitmap-index")
    repository.run("prune", f"--expire=@{int(cutoff)} +0000")


def _ref_of(entry: Entry) -> str:
    return entry.name.removeprefix(f"{STORE}/")


def _list_refs(repository: Repository) -> Iterator[Entry]:
    for line in repository.text("for-each-ref", _FORMAT).split("\n"):
        if not line:
            continue
        ref, target, tagged, committer, subject = line.split(" ", 4)
        path, commit = repository.git_dir / ref, tagged or target
        is_archive = committer == f"<{git.EMAIL}>"
        yield _Ref(
            path,
            subject if is_archive else f"commit {commit[:12]}",
            last_use(path),
            locks_of(repository.git_dir),
            frozenset([commit]),
        )
