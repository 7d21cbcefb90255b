"""The store of resolutions made by hand, as `git rerere` has one.

It has two folders of the same files: the patchset's, which is committed, and this clone's. Each
resolution is a diff, since a fork does not commit upstream's files. It is replayed only for the
stop that it was made for, and only if each hunk fits at exactly one place, in the same definition.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from vllm_fork import console, records, storage
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.merge.three_way import UnmergedPath
from vllm_fork.patchset import diff
from vllm_fork.process import CommandFailed
from vllm_fork.rebase import old_resolutions, resolution_file
from vllm_fork.rebase.resolution_file import Resolution
from vllm_fork.series.delta import FileDelta
from vllm_fork.series.stack import Index


@dataclass(frozen=True)
class Obstacle:
    """What a patch has met: paths that git cannot merge, or else findings."""

    files: Sequence[FileDelta]
    """The patch as it was written."""
    unmerged: Sequence[UnmergedPath] = ()
    findings: Sequence[Finding] = ()

    @property
    def key(self) -> str:
        """A checksum of data that stays the same when other lines change."""
        hunks = [(hunk.removed, hunk.added) for file in self.files for hunk in file.hunks]
        conflicts = [path.regions or _sides(path) for path in self.unmerged]
        problems = sorted({f.identity for f in self.findings if f.severity is Severity.PROBLEM})
        return hashlib.sha256(records.encode([hunks, conflicts, problems])).hexdigest()[:16]


@dataclass(frozen=True)
class Resolutions:
    index: Index
    committed: Path
    local: Path | None
    """None where every clone must get the same result."""

    def replay(self, obstacle: Obstacle, onto: str) -> str | None:
        """Apply the first resolution that fits a tree. The committed ones come first."""
        for folder in filter(None, (self.committed, self.local)):
            files = sorted(folder.glob(f"*-{obstacle.key}.json"))
            files += old_resolutions.find(
                folder, obstacle.files, obstacle.unmerged, obstacle.findings
            )
            if tree := next(self._replay_each(files, onto), None):
                return tree
        return None

    def remember(self, key: str, patch: str, made_on: str, before: str, after: str) -> None:
        """Record in this clone that a person turned the tree `before` into `after`."""
        if self.local:
            content = self._render(patch, made_on, before, after)
            storage.write(self.local / f"local-{key}.json", content)

    def to_commit(
        self, key: str, patch: str, made_on: str, before: str, after: str
    ) -> dict[str, bytes]:
        """Return the file for the patchset by its name, unless the patchset has one as good."""
        files = sorted(self.committed.glob(f"*-{key}.json"))
        if next(self._replay_each(files, before), None) == after:
            return {}
        name = f"{PurePosixPath(patch).stem[:60]}-{key}.json"
        return {name: self._render(patch, made_on, before, after)}

    def _render(self, patch: str, made_on: str, before: str, after: str) -> bytes:
        resolution = resolution_file.between(self.index.repository, patch, made_on, before, after)
        return records.encode(resolution, indent=1) + b"\n"

    def _replay_each(self, files: list[Path], onto: str) -> Iterator[str]:
        for file in files:
            try:
                if tree := resolution_file.apply(self.index, self._read(file), onto):
                    yield tree
            except records.UnreadableRecord as error:
                console.warn(f"{error.cause} {error.remedy}")
            except diff.MalformedDiff as error:
                console.warn(f"{file} is damaged: {error.problem}. It is not used.")
            except CommandFailed:
                continue  # A file that it adds, deletes or replaces whole is not as it was.

    def _read(self, file: Path) -> Resolution:
        if old_resolutions.has_whole_files(file):
            return old_resolutions.convert(self.index, file)
        return records.read(file, Resolution, "It is not used.")


def _sides(path: UnmergedPath) -> object:
    """A conflict that has no markers."""
    return path.path, path.upstream and (path.upstream.mode, path.upstream.id), path.ours is None
