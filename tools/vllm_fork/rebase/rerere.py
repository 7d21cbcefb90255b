"""Resolutions that were made by hand, kept for the next time that the same conflict comes up."""

from dataclasses import dataclass
from pathlib import Path

from vllm_fork import console, records
from vllm_fork.filetree import is_inside_tree
from vllm_fork.git import Entry
from vllm_fork.rebase import auto_resolve, git_merge, kept
from vllm_fork.rebase.stored_formats import RememberedResolution, StoredFile, remembered_name
from vllm_fork.series.stack import Index


@dataclass(frozen=True)
class RecordedResolutions:
    """A folder of resolutions made by hand, as `git rerere` keeps them."""

    folder: Path
    index: Index
    shared: Path | None = None
    """The patchset's folder of resolutions. They come first, so that every clone agrees."""

    def record(self, conflict_key: object, before: str, after: str) -> None:
        """Record that a person turned the tree `before` into `after`.

        Whole files are kept, so that the cache can be deleted and the replay is a merge.
        """
        changes = self.index.repository.changes(before, after)
        recorded = RememberedResolution(
            format=1,
            before={change.path: self._packed(change.old) for change in changes},
            after={change.path: self._packed(change.new) for change in changes},
        )
        records.write(self._file(conflict_key), recorded)

    def replay(self, conflict_key: object, onto: str) -> str | None:
        """Merge this conflict's resolution onto a tree. Return None if none fits."""
        if self.shared and (tree := kept.replay(self.index, self.shared, conflict_key, onto)):
            return tree
        file, repository = self._file(conflict_key), self.index.repository
        if not file.exists():
            return None
        try:
            recorded = records.read(file, RememberedResolution, "It is not used.")
        except records.UnreadableRecord as error:
            console.warn(f"{error.cause} {error.remedy}")
            return None
        before, after = self._unpacked(recorded.before), self._unpacked(recorded.after)
        base = git_merge.commit_on(repository, self.index.put(onto, before), None)
        ours = git_merge.commit_on(repository, self.index.put(onto, after), base)
        result = auto_resolve.resolve(self.index, base, onto, ours, auto=False)
        return None if result.conflicts else result.tree

    def _file(self, conflict_key: object) -> Path:
        return self.folder / remembered_name(conflict_key)

    def _packed(self, entry: Entry | None) -> StoredFile | None:
        return (entry.mode, self.index.repository.content(entry)) if entry else None

    def _unpacked(self, files: dict[str, StoredFile | None]) -> dict[str, Entry | None]:
        store = self.index.repository.store
        return {
            path: Entry(file[0], store(file[1])) if file else None
            for path, file in files.items()
            if is_inside_tree(path)
        }
