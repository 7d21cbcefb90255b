"""What the forks on this machine need of the cache, however long ago they last used it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import storage
from vllm_fork.cache import kinds
from vllm_fork.cache.entry import Entry, list_folder
from vllm_fork.errors import ForkError
from vllm_fork.patchset import parked
from vllm_fork.patchset.fork import CONFIG, Fork
from vllm_fork.text import as_utf8

_ID = re.compile(rb"\b(?:[0-9a-f]{64}|[0-9a-f]{40})\b")


@dataclass(frozen=True)
class Need:
    reason: str
    ids: frozenset[str]
    """Checksums and commits."""
    includes_history: bool = False

    def covers(self, entry: Entry) -> bool:
        if entry.kind == kinds.HISTORY and not self.includes_history:
            return False
        return not self.ids.isdisjoint(entry.ids)


def read_notes() -> dict[Path, Path]:
    """Return the root of each fork that has used the cache, by the file that notes it."""
    notes = list_folder(storage.cache_root() / kinds.FORKS)
    return {
        note: Path(os.fsdecode(note.read_bytes())) for note in notes if note.suffix != ".partial"
    }


def collect_needs(current: Fork | None) -> list[Need]:
    """Return the needs of the current fork, and of each one that has used the cache."""
    needs = list(_needs_of(current)) if current else []
    for note, root in read_notes().items():
        try:
            needs += _needs_of(Fork(root, root / "patchset"))
        except PermissionError as error:
            raise ForkError(
                f"Cannot tell what the fork at {root} needs: {error.filename} may not be read.",
                f"Make it readable, or delete {note} to disregard that fork.",
            ) from None
    return needs


def _needs_of(fork: Fork) -> Iterator[Need]:
    if not fork.root.is_dir():
        return
    yield Need(f"pinned by {fork.root}", _read_ids(fork.patchset / CONFIG))
    yield Need(f"a stopped rebase in {fork.root}", _read_ids(fork.rebase_record), True)
    for record in sorted(fork.patchset.glob(f"*/*{parked.SUFFIX}")):
        yield Need(f"the parked patch {record.with_suffix('')}", _read_ids(record))
    for work in list_folder(fork.root / "work"):
        yield Need(f"the work tree {work}", _read_ids(work / ".git" / "vllm-fork.json"))


def _read_ids(file: Path) -> frozenset[str]:
    """Search the text, so that a file with conflict markers or in a newer format counts too."""
    try:
        text = as_utf8(file.read_bytes()).lower()
    except (FileNotFoundError, NotADirectoryError):
        return frozenset()
    named = {checksum.decode() for checksum in _ID.findall(text)}
    return frozenset(named.union(*map(kinds.wheels_of_commit, named)))
