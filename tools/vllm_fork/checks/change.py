"""What checks look at: each patch and each overlay file, before a merge and after it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vllm_fork.git import Repository
from vllm_fork.merge.moves import Move
from vllm_fork.patchset.config import Pin
from vllm_fork.pysource.modules import Modules
from vllm_fork.pysource.tracking import SymbolTracker
from vllm_fork.series.delta import FileDelta


@dataclass(frozen=True, eq=False)
class Change:
    """A patch or an overlay file, which led from `base` to `ours`, and now to `merged`."""

    series: "MergedSeries"
    name: str
    base: Modules
    ours: Modules
    upstream: Modules
    """What it was merged onto: the new pin, with the patches before it."""
    merged: Modules
    old_files: list[FileDelta]
    """How `ours` differs from `base`."""
    new_files: list[FileDelta]
    """How `merged` differs from `upstream`."""
    moves: Sequence[Move] | None = None
    """The definitions that its hunks followed. None if a person chose where they go."""
    unmerged: Sequence[str] = ()
    """The old paths of its files that are in conflict, and so are not in `new_files`."""
    unseen_files: Sequence[FileDelta] = ()
    """Its files as they were written, if it is new to the fork. Nobody has accepted them yet."""
    is_overlay: bool = False

    @cached_property
    def old_python(self) -> list[FileDelta]:
        return [file for file in self.old_files if file.is_python]

    @cached_property
    def new_python(self) -> list[FileDelta]:
        return [file for file in self.new_files if file.is_python]

    @cached_property
    def changed_python(self) -> list[FileDelta]:
        """Those of `new_python` that are not byte for byte what they were."""
        same = {(file.path, file.old, file.new) for file in self.old_files}
        return [file for file in self.new_python if (file.path, file.old, file.new) not in same]

    @cached_property
    def tracker(self) -> SymbolTracker:
        """Where the definitions of `ours` are in `merged`."""
        return SymbolTracker(self.ours.repository, self.ours.tree, self.merged.tree)

    @cached_property
    def upstream_moves(self) -> SymbolTracker:
        """Where the definitions of `base` are in `upstream`."""
        return SymbolTracker(self.base.repository, self.base.tree, self.upstream.tree)


@dataclass(eq=False)
class MergedSeries:
    """All the changes of a transaction. Each of its trees has the overlay's files in it."""

    repository: Repository
    pin: Pin
    scratch: Path
    """A folder that lasts as long as the transaction is worked on."""
    is_strict: bool
    """Whether a check that cannot run is an error."""
    before: str
    """The patches on the base that they were written for."""
    current: str
    """The fork as it is now, which is what the overlay was written for."""
    base: str
    """What the patches go on top of."""
    after: str
    changes: list[Change] = field(default_factory=list)
    stale_paths: Collection[str] | None = None
    """The files that must be checked again since the last time. None stands for all."""

    @cached_property
    def patches(self) -> list[Change]:
        return [change for change in self.changes if not change.is_overlay]

    @cached_property
    def overlay(self) -> Mapping[str, Change]:
        """The overlay's files by their paths in the wheel."""
        return {change.new_files[0].path: change for change in self.changes if change.is_overlay}
