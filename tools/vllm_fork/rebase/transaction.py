"""A transaction: what is to become of each patch of a series. It lands whole or not at all.

A command begins one, says which patches to push, delete or park, and hands it to `sequencer`.
While it waits for a person, it is stored as it stands.
"""

import enum
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from vllm_fork import storage
from vllm_fork.checks.finding import Finding
from vllm_fork.filetree import read_folder
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Patch
from vllm_fork.patchset.series import Series
from vllm_fork.patchset.variant import Variant


class Origin(enum.StrEnum):
    """Where a patch comes from."""

    SERIES = "series"
    PARKED = "parked"
    NEW = "new"


class Action(enum.StrEnum):
    PUSH = "push"
    DELETE = "delete"
    PARK = "park"
    OMIT = "omit"
    """Leave it out of a variant."""


@dataclass(frozen=True)
class Decision:
    """What a person made of a patch: a diff from the tree `parent`."""

    parent: str
    diff: bytes
    key: str | None = None
    """What the patch had stopped for. See `resolutions`."""


@dataclass
class Step:
    """One line of the to-do list."""

    name: str
    origin: Origin
    action: Action = Action.PUSH
    reason: str = ""
    """Why it is parked."""
    decision: Decision | None = None
    patch: bytes = b""
    """The file of a new patch."""
    warnings: list[Finding] = field(default_factory=list)
    """What was noticed as a new patch was taken in."""


@dataclass(frozen=True)
class Options:
    auto: bool = True
    """Whether to resolve what git does not."""
    verify: bool = True
    """Whether a problem is a stop. It is reported either way."""
    fix_imports: bool = False
    park_stops: bool = False


@dataclass(frozen=True)
class Stop:
    """Where a transaction is waiting for a person."""

    patch: str | None
    """None if every patch is merged, and the overlay is what is wrong."""
    head: str
    """The commit that was checked out in the workspace."""
    key: str | None = None
    is_empty: bool = False
    """Whether the patch stopped for changing nothing, so that an empty index is no decision."""


@dataclass
class Transaction:
    """Patches of the series that are not in `todo` stay as they are, under all that is pushed."""

    format: Literal[3]
    command: str
    """For reports alone."""
    source: Pin
    """What the patches in `todo` were written for."""
    target: Pin
    series_digest: str
    """Of the series and its pin at the start. If it changes, the transaction is over or void."""
    options: Options
    todo: list[Step] = field(default_factory=list)
    on_series: bool = False
    """Whether the new patches were written on top of the series."""
    variant: Variant | None = None
    """If it is set, only resolutions are written to the patchset."""
    stop: Stop | None = None
    """None while a command is at work, and so after one was killed."""
    owns_workspace: bool = False
    has_progress: bool = False
    """Whether a stop has stored what was worked out for it."""
    others: "list[Transaction]" = field(default_factory=list)
    """Those of other series, which land together with it."""

    @classmethod
    def begin(cls, fork: Fork, command: str, target: Pin, options: Options) -> "Transaction":
        """Return a transaction that changes no patch yet."""
        pin = fork.pin(target.name)
        return cls(3, command, pin, target, series_digest(fork, pin.name), options)

    @property
    def series(self) -> str:
        return self.target.name

    @property
    def parts(self) -> "list[Transaction]":
        return [self, *self.others]

    @property
    def current(self) -> "Transaction":
        """The part that is waiting for a person, or else this one."""
        return next((part for part in self.parts if part.stop), self)

    @property
    def brings_patches(self) -> bool:
        """Whether it pushes patches that are not in the series."""
        return any(step.origin is not Origin.SERIES for step in self.todo)

    @property
    def moves_pin(self) -> bool:
        return self.source != self.target and not (self.brings_patches or self.variant)

    @property
    def stop_reason(self) -> str:
        """The reason that is recorded for a patch that is parked because it stopped."""
        return f"It does not carry to {self.target}."

    def replay(self, series: Series) -> None:
        """Pop every patch of the series, and push it again."""
        self.todo += [Step(patch.name, Origin.SERIES) for patch in series.patches]

    def push_new(self, patch: Patch, warnings: Sequence[Finding] = ()) -> None:
        self.todo.append(Step(patch.name, Origin.NEW, patch=patch.raw, warnings=list(warnings)))

    def push_parked(self, name: str) -> None:
        self.todo.append(Step(name, Origin.PARKED))

    def delete(self, name: str) -> None:
        step = self.step(name)
        step.action, step.decision = Action.DELETE, None

    def park(self, name: str, reason: str) -> None:
        """Park a patch. Those that depend on it follow."""
        step = self.step(name)
        step.action, step.reason, step.decision = Action.PARK, reason, None

    def step(self, name: str) -> Step:
        return next(step for step in self.todo if step.name == name)


def toolkit_digest() -> str:
    """Return a checksum of this program, on which whatever it has worked out depends."""
    return storage.key(read_folder(Path(__file__).parents[1]))


def series_digest(fork: Fork, series: str) -> str:
    """Return a checksum of a series and its pin as they are now."""
    return storage.key(asdict(fork.pin(series)), fork.series(series).fingerprint)
