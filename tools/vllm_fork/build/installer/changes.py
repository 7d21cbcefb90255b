"""The files to write and remove, so that an install becomes another."""

import os
from collections.abc import Iterable
from pathlib import Path

from . import bytecode
from .errors import Refusal
from .install import Install, Row, format_record
from .transaction import File

Changes = dict[Path, File | None]


def between(installed: Install, target: Install) -> Changes:
    """Return the changes by absolute path, with those to bytecode and to `RECORD`."""
    rows = {path: row for path, row in target.rows.items() if not bytecode.is_generated(path, row)}
    compiled = {path for path, row in installed.rows.items() if bytecode.is_generated(path, row)}
    removed = sorted(installed.rows.keys() - rows.keys() - compiled)
    changes: dict[str, File | None] = dict.fromkeys(removed)
    for path, file in target.pending.items():
        if not (installed.site / path).is_file() or installed.read(path) != file:
            changes[path] = file
    if not changes:
        return {}

    # pip compiles what it installs and lists that in RECORD. uv leaves it to the first import.
    refreshed = bytecode.refresh(installed.site, changes, recompile=bool(compiled))
    for path in compiled | refreshed.keys():
        if refreshed.get(path, True):
            rows[path] = Row()
    changes |= refreshed
    record = target.info("RECORD")
    changes[record] = target.pending.get(record) or File(format_record(rows | {record: Row()}))
    return {Path(os.path.normpath(installed.site / path)): file for path, file in changes.items()}


def require_writable(site: Path, paths: Iterable[Path]) -> None:
    """Refuse if a folder that would change is read-only, or is a link to someplace else."""
    for folder in sorted({site, *(path.parent for path in paths)}):
        lineage = [folder, *folder.parents]
        for link in lineage:
            if site in link.parents and link.is_symlink() and link.is_dir():
                raise Refusal(
                    f"{link} is a link to {link.resolve()}, which other installs may share.",
                    "Install vLLM into this environment itself.",
                )
        existing = next(parent for parent in lineage if parent.is_dir())
        if not os.access(existing, os.W_OK | os.X_OK):
            raise Refusal(
                f"The install is read-only: this user cannot write to {existing}.",
                "Run this as the install's owner, or as a step in building the image.",
            )
