"""Remove the entries that have long gone unused."""

import os
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vllm_fork import console, scratch, storage
from vllm_fork.cache import activity, forks, inventory, kinds, sources
from vllm_fork.cache.entry import Entry, Size, is_draft, list_folder, locks_of, measure, modified
from vllm_fork.patchset.fork import Fork

DAY = 86_400


@dataclass
class Pruning:
    """What a prune removed, or in a dry run would remove."""

    days: int
    is_dry_run: bool
    removed: dict[Entry, Size] = field(default_factory=dict)
    freed: int = 0
    """Bytes. A dry run can only estimate those of the store."""
    kept: dict[Entry, str] = field(default_factory=dict)
    """The entries that are old enough but in use, each with its user."""
    failures: list[str] = field(default_factory=list)

    def add(self, entry: Entry, size: Size) -> None:
        self.removed[entry] = size
        self.freed += size.own


def prune(current: Fork | None, days: int, dry_run: bool) -> Pruning:
    """Remove what nothing is using, and nothing has used for `days`."""
    result = Pruning(days, dry_run)
    if not dry_run:
        scratch.remove_abandoned()
    if not storage.cache_root().exists():
        return result
    stock = inventory.take(current)
    cutoff = max(0, time.time() - days * DAY)
    old = [entry for entry in stock.entries if _idle_since(entry) <= cutoff]
    result.kept = {entry: stock.users[entry] for entry in old if entry in stock.users}
    unused = [entry for entry in old if entry not in stock.users]
    if dry_run:
        for entry in unused:
            result.add(entry, entry.measure())
        return result
    with console.progress("Pruning the cache", len(unused) or None) as advance:
        for entry in unused:
            if entry.kind != sources.STORE:
                _remove(entry, result)
                advance(1)
        if refs := [entry for entry in stock.entries if entry.kind == sources.STORE]:
            _remove_sources([entry for entry in refs if entry in unused], cutoff, result)
    _tidy(set(stock.entries).difference(result.removed), cutoff)
    return result


def _idle_since(entry: Entry) -> float:
    if is_draft(entry.path) and entry.path.is_dir():  # Unless it is locked, it was abandoned.
        return 0
    return entry.last_used


def _remove(entry: Entry, result: Pruning) -> None:
    size = entry.measure()
    try:
        if _was_used_since_listing(entry):
            result.kept[entry] = inventory.RUNNING
            return
        with activity.exclusive(entry.locks) as is_free:
            if not is_free:
                result.kept[entry] = inventory.RUNNING
                return
            _discard(entry.path)
            for file in entry.locks:
                file.unlink(missing_ok=True)
    except OSError as error:
        result.failures.append(f"{entry.name}: {error.strerror or error}")
    else:
        result.add(entry, size)


def _was_used_since_listing(entry: Entry) -> bool:
    return modified(storage.hold_file(entry.path)) > entry.last_used


def _discard(path: Path) -> None:
    """Make it a draft first, so that no command ever finds half of an entry."""
    if path.is_dir() and not is_draft(path):
        path = path.rename(path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial"))
    storage.remove(path)


def _remove_sources(entries: list[Entry], cutoff: float, result: Pruning) -> None:
    folder = storage.cache_root() / sources.STORE
    with activity.exclusive(locks_of(folder)) as is_free:
        idle = [entry for entry in entries if is_free and not _was_used_since_listing(entry)]
        result.kept |= {entry: inventory.RUNNING for entry in entries if entry not in idle}
        if is_free:
            before = measure(folder).total
            result.removed |= {entry: entry.measure() for entry in idle}
            sources.remove(idle, cutoff)
            result.freed += max(0, before - measure(folder).total)


def _tidy(remaining: set[Entry], cutoff: float) -> None:
    """Remove the bookkeeping of what is gone."""
    root = storage.cache_root()
    for family in list_folder(root / kinds.ENVIRONMENTS):
        with activity.exclusive([storage.lock_file(family)]) as is_free, suppress(OSError):
            if is_free:
                family.rmdir()
    for note, fork in forks.read_notes().items():
        if modified(note) <= cutoff and not os.path.exists(fork):  # Its disk may come back.
            note.unlink(missing_ok=True)
    marks = {storage.hold_file(entry.path) for entry in remaining}
    for file in list_folder(root / kinds.LOCKS):
        if file not in marks and modified(file) <= cutoff:
            with suppress(OSError), activity.exclusive([file]) as is_free:
                if is_free:
                    file.unlink()
