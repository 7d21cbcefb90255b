"""The wheels of one release with their verdicts, and `release.json`, which describes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import UNSET, UnsetType

from vllm_fork import records
from vllm_fork.build import dist
from vllm_fork.build.manifest import describe_parked
from vllm_fork.build.wheel_info import BuiltWheel
from vllm_fork.gate.verdict import Hardware, Verdict
from vllm_fork.package_index.artifact import Artifact
from vllm_fork.patchset.config import PinSummary
from vllm_fork.patchset.fork import Patchset
from vllm_fork.patchset.parked import ParkedSummary
from vllm_fork.patchset.variant import WheelId

RECORD = "release.json"


@dataclass(frozen=True)
class Member:
    """A wheel that is fit to be released."""

    wheel: BuiltWheel
    sha256: str
    verdicts: list[Verdict]
    """Each run of the whole gate, all of them passed. There may be none."""
    base: Artifact | None
    """The wheel that it was spliced into, or None after a build from source."""
    packages: dict[Path, str]
    """The wheels of other packages that it requires, with their checksums."""

    @property
    def files(self) -> dict[Path, str]:
        """The wheel and those, with their checksums."""
        return {self.wheel.path: self.sha256} | self.packages

    @property
    def delta(self) -> str | None:
        """The name of its delta, if it has one."""
        if self.base is None:
            return None
        return self.wheel.path.with_suffix(dist.DELTA_SUFFIX).name

    @property
    def architecture(self) -> str:
        platform = self.wheel.path.stem.rpartition("-")[2]
        return "x86_64" if platform.endswith("x86_64") else platform.rpartition("_")[2]

    @property
    def options(self) -> str:
        """The options of `build` that make it a variant."""
        return str(self.wheel.variant or "")


@dataclass(frozen=True)
class Contents:
    tag: str
    commit: str
    patchset: Patchset
    members: list[Member]
    """The first is the main wheel, whose companion files have the plain names."""

    def constraints_file(self, member: Member) -> str:
        if member.wheel.version == self.members[0].wheel.version:
            return dist.CONSTRAINTS
        return f"constraints-{member.wheel.version}.txt"

    def verdict_stem(self, member: Member, verdict: Verdict) -> str:
        """Return the name of a verdict's two files, without `.json` and `.md`."""
        stem = "gate-gpu" if verdict.hardware.gpus else "gate-cpu"
        if member is self.members[0]:
            return stem
        return f"{stem}-{member.wheel.version}-{member.architecture}"

    def to_json(self) -> str:
        parked = describe_parked(self.patchset)
        wheels = [self._describe(member) for member in self.members]
        version: Literal[1, 2] = 2 if any(member.packages for member in self.members) else 1
        record = _Record(
            version, self.patchset.config.number, self.tag, self.commit, wheels, parked
        )
        return records.encode(record, indent=2).decode() + "\n"

    def _describe(self, member: Member) -> "_Wheel":
        return _Wheel(
            name=member.wheel.path.name,
            version=member.wheel.version,
            sha256=member.sha256,
            architecture=member.architecture,
            vllm=member.wheel.vllm,
            options=member.options,
            features=member.wheel.features,
            constraints=self.constraints_file(member),
            gated=bool(member.verdicts),
            gates=[
                _Gate(result.hardware, result.date, f"{self.verdict_stem(member, result)}.json")
                for result in member.verdicts
            ],
            delta=member.delta,
            packages=[WheelId(path.name, sha) for path, sha in member.packages.items()] or UNSET,
        )


@dataclass(frozen=True)
class _Gate:
    hardware: Hardware
    date: str
    verdict: str


@dataclass(frozen=True)
class _Wheel:
    name: str
    version: str
    sha256: str
    architecture: str
    vllm: PinSummary
    options: str
    features: list[str]
    constraints: str
    gated: bool
    gates: list[_Gate]
    delta: str | None
    packages: list[WheelId] | UnsetType


@dataclass(frozen=True)
class _Record:
    """`release.json`. docs/reference/files.md describes each field."""

    format: Literal[1, 2]
    """It is 2 only if a wheel has `packages`."""
    number: int
    tag: str
    commit: str
    wheels: list[_Wheel]
    parked: dict[str, list[ParkedSummary]]
