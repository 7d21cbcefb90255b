"""Resolutions that were made by hand, kept for the next time that the same conflict comes up."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import console, storage
from vllm_fork.git import Entry
from vllm_fork.patchset.diff import is_inside_tree
from vllm_fork.rebase import merging, resolution
from vllm_fork.series.stack import Index

FORMAT = 1

_Files = dict[str, list[str] | None]
"""Each file's mode and content, or None where it is absent."""


@dataclass(frozen=True)
class Memory:
    folder: Path
    index: Index

    def keep(self, situation: object, before: str, after: str) -> None:
        """Whole files are kept, so that the cache can be deleted and the replay is a merge."""
        changes = self.index.repository.changes(before, after)
        record = {
            "format": FORMAT,
            "before": {change.path: self._packed(change.old) for change in changes},
            "after": {change.path: self._packed(change.new) for change in changes},
        }
        storage.write(self._file(situation), json.dumps(record).encode())

    def replay(self, situation: object, onto: str) -> str | None:
        file, repository = self._file(situation), self.index.repository
        if not file.exists():
            return None
        try:
            record = json.loads(file.read_bytes())
            if record["format"] != FORMAT:
                raise ValueError
            before, after = (self._unpacked(record[side]) for side in ("before", "after"))
        except (ValueError, KeyError, TypeError, AttributeError):
            console.warn(f"{file} is damaged or from a newer vllm-fork, and is not used.")
            return None
        base = merging.commit_on(repository, self.index.put(onto, before), None)
        ours = merging.commit_on(repository, self.index.put(onto, after), base)
        result = resolution.resolve(self.index, base, onto, ours, auto=False)
        return None if result.conflicts else result.tree

    def _file(self, situation: object) -> Path:
        return self.folder / f"{storage.key(situation)}.json"

    def _packed(self, entry: Entry | None) -> list[str] | None:
        content = self.index.repository.content(entry)
        return [entry.mode, base64.b64encode(content).decode()] if entry else None

    def _unpacked(self, files: _Files) -> dict[str, Entry | None]:
        store = self.index.repository.store
        return {
            path: Entry(file[0], store(base64.b64decode(file[1]))) if file else None
            for path, file in files.items()
            if is_inside_tree(path)
        }
