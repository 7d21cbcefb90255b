"""The gate's verdict on one wheel, on one kind of hardware."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec import UNSET, UnsetType

from vllm_fork import records
from vllm_fork.gate.comparison import Status
from vllm_fork.patchset.variant import Variant, WheelId

VERDICT, SUMMARY, JUNIT = "verdict.json", "summary.md", "junit.xml"
LOGS, JOURNAL = "logs", "journal"


@dataclass(frozen=True)
class Checksum:
    sha256: str


@dataclass(frozen=True)
class Hardware:
    gpus: list[str]
    cpu: str


@dataclass(frozen=True)
class NotableTest:
    """A test that did not simply pass or skip."""

    suite: str
    test: str
    standing: Status
    stock: str | None
    ours: str
    message: str
    stock_message: str | UnsetType = UNSET
    """Only for a test that fails differently on the official wheel."""


@dataclass(frozen=True)
class Verdict:
    """`verdict.json`. docs/reference/files.md describes each field."""

    format: Literal[1]
    passed: bool
    objections: list[str]
    wheel: WheelId
    official_wheel: Checksum
    hardware: Hardware
    settings: str
    date: str
    passed_on_both: int
    counts: dict[str, dict[Status, int]]
    files: dict[str, str]
    unreached: list[str]
    excluded: dict[str, str]
    tests: list[NotableTest]
    partial: list[str] = field(default_factory=list)
    architecture: str | UnsetType = UNSET
    variant: Variant | UnsetType = UNSET

    def tests_with(self, *statuses: Status) -> list[NotableTest]:
        return [test for test in self.tests if test.standing in statuses]

    def to_json(self) -> str:
        return records.encode(self, indent=2).decode()


def folder(dist: Path, wheel_sha256: str, on_gpu: bool, partial: bool) -> Path:
    """Return where a verdict goes. A partial run has its own, so it never replaces a whole one."""
    name = f"{wheel_sha256[:16]}-{'gpu' if on_gpu else 'cpu'}"
    return dist / "gate" / (f"{name}-partial" if partial else name)


def read_all(dist: Path, wheel_sha256: str) -> list[Verdict]:
    """Return every verdict in `dist` on the wheel that has this checksum."""
    found = []
    for on_gpu, partial in itertools.product((False, True), repeat=2):
        file = folder(dist, wheel_sha256, on_gpu, partial) / VERDICT
        if file.exists():
            found.append(records.read(file, Verdict, "Upgrade vllm-fork, or run the gate again."))
    return [verdict for verdict in found if verdict.wheel.sha256 == wheel_sha256]
