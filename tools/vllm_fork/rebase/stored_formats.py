"""The files that a rebase stores, and the keys that name them.

Users keep these files across versions of the toolkit. A resolution's file is named by a checksum of
its key's `repr()` or JSON, so every name, order and wording here must stay.
"""

import hashlib
import re
from dataclasses import dataclass, field
from typing import Literal

from vllm_fork import records, storage
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.variant import Variant
from vllm_fork.rebase.finding import Finding
from vllm_fork.rebase.git_merge import UnmergedPath
from vllm_fork.series.delta import FileDelta

UNDEFINED = "`{name}` is undefined"
REQUIRED_FIELD = "the required field `{second}` follows `{first}`, which has a default"

# The kinds of problem whose whole `detail` is in a key, each with words that it has.
_BY_WORDING = (
    ("compile", ""),
    ("undefined", ""),
    ("duplicate", " is there "),
    ("field", "the required field "),
    ("duplicate", " are both there"),
    ("misplaced", ""),
    ("import", " no longer exists"),
)

StoredFile = tuple[str, bytes]
"""A file's mode and content."""


@dataclass(frozen=True)
class Stop:
    """Where a rebase is waiting for a person."""

    patch: str | None
    """None if every patch is carried, and the overlay is what is wrong."""
    head: str
    """The commit that was checked out in the workspace."""


@dataclass(frozen=True)
class StoredJob:
    """`rebase.json`: a job, with each patch as its bytes and each decision as a pair."""

    format: Literal[1, 2]
    """2 is written. Format 1 may lack the fields that have a default."""
    command: str
    source: Pin
    target: Pin
    origin: str
    incoming: dict[str, bytes]
    on_series: bool
    auto: bool
    verify: bool
    fix_imports: bool
    decisions: dict[str, tuple[str | None, bytes]]
    owns_workspace: bool
    stop: Stop | None
    parked: dict[str, str] = field(default_factory=dict)
    parks_stops: bool = False
    variant: Variant | None = None


@dataclass(frozen=True)
class RememberedResolution:
    """The files that a resolution changed in this clone. None stands for one that is absent."""

    format: Literal[1]
    before: dict[str, StoredFile | None]
    after: dict[str, StoredFile | None]


@dataclass(frozen=True)
class KeptResolution:
    """A resolution in `patchset/resolutions/`."""

    format: Literal[1]
    patch: str
    made_on: str
    places: list[str]
    """For each hunk, the classes and functions around it."""
    diff: list[str]
    """The lines of the resolved patch."""


@dataclass(frozen=True)
class Entry:
    """Upstream's side of a conflict that has no markers, as a key spells it."""

    mode: str
    id: str


def signature(unmerged: UnmergedPath) -> object:
    """Return what git could not merge, in terms that stay the same when other lines change."""
    if regions := re.findall(rb"(?ms)^<{7,} .*?^>{7,} ", unmerged.marked or b""):
        return regions
    upstream = unmerged.upstream and Entry(unmerged.upstream.mode, unmerged.upstream.id)
    return unmerged.path, upstream, unmerged.ours is None


def conflict_key(old: list[FileDelta], signatures: list[object], problems: list[Finding]) -> object:
    """Return the key of a patch's stop: by what git could not merge, or else by its problems.

    Other problems count only where there is none of `_BY_WORDING`, and then by the names that they
    quote, so that a new check or a new ty orphans no resolution.
    """
    worded = [
        (problem.kind, problem.path, problem.detail.partition(" (line")[0])
        for kind, words in _BY_WORDING
        for problem in problems
        if problem.kind.removesuffix("-moved") == kind and words in problem.detail
    ]
    named = [
        (problem.kind, problem.path, re.findall("`(.+?)`", problem.detail)) for problem in problems
    ]
    hunks = [(hunk.removed, hunk.added) for file in old for hunk in file.hunks]
    return hunks, signatures or worded or named


def warnings_in_key(warnings: list[Finding]) -> list[Finding]:
    """Return the warnings that count as problems in a key, and so may have a resolution."""
    return [warning for warning in warnings if warning.kind == "duplicate"]


def remembered_name(key: object) -> str:
    """Return the name of the file in which a clone remembers a resolution."""
    return f"{storage.key(key)}.json"


def kept_suffix(key: object) -> str:
    """Return how the name of a kept resolution's file ends."""
    return f"-{hashlib.sha256(records.encode(key)).hexdigest()[:16]}.json"
