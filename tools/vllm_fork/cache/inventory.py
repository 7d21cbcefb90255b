"""The cache's entries, each with what is using it."""

from dataclasses import dataclass

from vllm_fork import console, storage
from vllm_fork.cache import activity, forks, kinds, sources
from vllm_fork.cache.entry import Entry, Size, list_folder, measure
from vllm_fork.patchset.fork import Fork

RUNNING = "a running command"


@dataclass(frozen=True)
class Inventory:
    entries: list[Entry]
    users: dict[Entry, str]
    """Of each entry that is in use, in a few words."""


@dataclass(frozen=True)
class Sizes:
    entries: dict[Entry, Size]
    folders: dict[str, Size]
    """Of everything at the top of the cache."""


def measure_all(contents: Inventory) -> Sizes:
    """Return the size of every entry and folder."""
    entries: dict[Entry, Size] = {}
    folders = {}
    with console.progress("Measuring the cache"):
        for path in list_folder(storage.cache_root()):
            by_entry = {
                entry: entry.measure() for entry in contents.entries if entry.kind == path.name
            }
            entries |= by_entry
            if by_entry and path.name != sources.STORE:  # Its refs share objects.
                folders[path.name] = Size.sum(by_entry.values())
            else:
                folders[path.name] = measure(path)
    return Sizes(entries, folders)


def take(current: Fork | None) -> Inventory:
    """List the cache, and change nothing in it. `current` counts even if it has not used it yet."""
    entries = kinds.list_entries()
    needs, busy = forks.collect_needs(current), activity.find_busy_paths()
    users = {}
    for entry in entries:
        reasons = [need.reason for need in needs if need.covers(entry)]
        if reasons:
            users[entry] = reasons[0]
        elif entry.path in busy or activity.is_locked(entry.locks):
            users[entry] = RUNNING
    return Inventory(entries, users)
