"""The four trees of a merge, and what the patch does before and after it."""

from dataclasses import dataclass
from functools import cached_property

from vllm_fork.pysource.modules import Modules
from vllm_fork.rebase.whereabouts import Whereabouts
from vllm_fork.series.delta import FileDelta


@dataclass(frozen=True)
class Versions:
    base: Modules
    ours: Modules
    upstream: Modules
    merged: Modules
    old: list[FileDelta]
    """The Python files that differ between `base` and `ours`."""
    new: list[FileDelta]
    """Those that differ between `upstream` and `merged`."""

    @cached_property
    def whereabouts(self) -> Whereabouts:
        """Where the definitions of `ours` are in `merged`."""
        return Whereabouts(self.ours.repository, self.ours.tree, self.merged.tree)

    @cached_property
    def upstream_moves(self) -> Whereabouts:
        """Where the definitions of `base` are in `upstream`."""
        return Whereabouts(self.base.repository, self.base.tree, self.upstream.tree)
