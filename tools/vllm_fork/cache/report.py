"""The output of `cache` and `cache prune`, as text and as JSON."""

import time
from datetime import UTC, datetime

from rich.filesize import decimal

from vllm_fork import console, storage
from vllm_fork.cache import inventory, kinds
from vllm_fork.cache.entry import Entry, Size
from vllm_fork.cache.inventory import Inventory
from vllm_fork.cache.prune import DAY, Pruning

_FORMAT = 1


def describe_inventory(contents: Inventory) -> dict[str, object]:
    """Return the JSON of `cache`."""
    sizes = inventory.measure_all(contents)
    return {
        "format": _FORMAT,
        "path": str(storage.cache_root()),
        "bytes": Size.sum(sizes.folders.values()).total,
        "folders": {name: size.total for name, size in sizes.folders.items()},
        "entries": [
            _describe(e, size) | {"used_by": contents.users.get(e)}
            for e, size in sizes.entries.items()
        ],
    }


def describe_pruning(result: Pruning) -> dict[str, object]:
    """Return the JSON of `cache prune`."""
    return {
        "format": _FORMAT,
        "dry_run": result.is_dry_run,
        "freed_bytes": result.freed,
        "removed": [_describe(entry, size) for entry, size in result.removed.items()],
        "kept": [{"name": entry.name, "used_by": user} for entry, user in result.kept.items()],
    }


def render_inventory(contents: Inventory) -> str:
    sizes = inventory.measure_all(contents)
    folders = sizes.folders
    if not folders:
        return f"{storage.cache_root()} is empty."
    lines = []
    for name in sorted(folders, key=lambda item: -folders[item].total):
        kind = kinds.KINDS.get(name)
        holds = kind.holds if kind else kinds.BOOKKEEPING.get(name, "Unknown, and never pruned")
        lines.append(f"{decimal(folders[name].total):>10}  {name}: {holds}")
        if kind and kind.is_itemized:
            entries = sorted(
                (e for e in sizes.entries if e.kind == name), key=lambda e: e.description
            )
            lines += [
                f"  {_line(item, sizes.entries[item], contents.users.get(item))}"
                for item in entries
            ]
    whole = Size.sum(folders.values())
    summary = f"{storage.cache_root()} holds {decimal(whole.total)}"
    if whole.shared:
        summary += f", of which {decimal(whole.shared)} is hard links, as into uv's cache"
    return "\n".join([*lines, f"{summary}."])


def render_pruning(result: Pruning) -> str:
    lines = [
        _line(entry, size)
        for entry, size in result.removed.items()
        if kinds.KINDS[entry.kind].is_itemized
    ]
    if result.removed:
        what = "1 entry" if len(result.removed) == 1 else f"{len(result.removed)} entries"
        summary = (
            "Would remove {} and free {}." if result.is_dry_run else "Removed {} and freed {}."
        )
        lines.append(summary.format(what, decimal(result.freed)))
    else:
        lines.append(f"Nothing is idle and unused for {console.count(result.days, 'day')}.")
    if shared := Size.sum(result.removed.values()).shared:
        lines.append(f"Another {decimal(shared)} is hard links, which `uv cache clean` can free.")
    if result.kept:
        lines.append(f"Kept {len(result.kept)} in use. `vllm-fork cache` shows by what.")
    return "\n".join(lines)


def _describe(entry: Entry, size: Size) -> dict[str, object]:
    last_used = datetime.fromtimestamp(entry.last_used, UTC).isoformat(timespec="seconds")
    return {
        "name": entry.name,
        "description": entry.description,
        "bytes": size.total,
        "shared_bytes": size.shared,
        "last_used": last_used,
    }


def _line(entry: Entry, size: Size, user: str | None = None) -> str:
    facts = _age(entry.last_used)
    if user:
        facts += f"; in use: {user}"
    return f"{decimal(size.total):>10}  {entry.description or entry.name} ({facts})"


def _age(last_used: float) -> str:
    days = int((time.time() - last_used) / DAY)
    return f"used {console.count(days, 'day')} ago" if days > 0 else "used today"
