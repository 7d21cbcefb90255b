"""A parked patch: one that is in its series' folder and not in the wheel.

The series moves on without it, so a record beside it says what it applies to. That is the base of
the three-way merge that brings it back.
"""

from dataclasses import dataclass
from typing import Literal, TypedDict

from vllm_fork import records
from vllm_fork.patchset.config import Pin, PinSummary
from vllm_fork.patchset.patch import Patch
from vllm_fork.text import decode, encode

SUFFIX = ".parked"


@dataclass(frozen=True)
class _Record:
    format: Literal[1, 2]
    reason: str
    pin: Pin
    base: list[str]
    needs: tuple[str, ...] = ()
    """Format 1 lacks it."""


class ParkedSummary(TypedDict):
    """A parked patch as `status` and the manifest show it."""

    name: str
    subject: str
    reason: str
    pin: PinSummary


@dataclass(frozen=True)
class ParkedPatch:
    patch: Patch
    reason: str
    pin: Pin
    """The upstream that the patch was last applied to."""
    base: bytes
    """How the files that it edits or uses differed from that upstream, as one diff."""
    needs: tuple[str, ...]
    """The patches that it was parked with, because it depends on them."""
    record: bytes
    """The record as it is stored."""

    @property
    def name(self) -> str:
        return self.patch.name

    @property
    def files(self) -> dict[str, bytes]:
        """The patch and its record, by file name."""
        return {self.name: self.patch.raw, self.name + SUFFIX: self.record}

    def describe(self) -> ParkedSummary:
        return {
            "name": self.name,
            "subject": self.patch.description.subject,
            "reason": self.reason,
            "pin": self.pin.describe_publicly(),
        }

    @classmethod
    def of(
        cls, patch: Patch, reason: str, pin: Pin, base: bytes, needs: tuple[str, ...]
    ) -> "ParkedPatch":
        """Make the record for a patch that is being parked."""
        record = _Record(2, reason, pin, decode(base).split("\n")[:-1], needs)
        return cls(patch, reason, pin, base, needs, records.encode(record, indent=1) + b"\n")

    @classmethod
    def parse(cls, patch: Patch, raw: bytes, title: str) -> "ParkedPatch":
        """Read the record of a patch that is parked."""
        record = records.decode(raw, _Record, title, "Restore it, or upgrade vllm-fork.")
        base = encode("".join(f"{line}\n" for line in record.base))
        return cls(patch, record.reason, record.pin, base, record.needs, raw)
