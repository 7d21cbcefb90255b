"""`release.toml`: the wheels that each release holds, and where each is gated."""

import re
import shlex
from dataclasses import dataclass
from typing import TypedDict

from vllm_fork.errors import ForkError
from vllm_fork.filetree import read_at_most
from vllm_fork.patchset import toml_schema
from vllm_fork.patchset.config import ARCHITECTURES
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.variant import NO_FEATURE, Request

FILE = "release.toml"
FORMAT = 1

_NAME = f"patchset/{FILE}"
_ARCHITECTURE = ("|".join(ARCHITECTURES), " or ".join(ARCHITECTURES))
_WORD = (r"[^-\s]\S*", "one word that does not start with a dash")
_LINE = (r"[^-\s].*", "text that does not start with a dash")


@dataclass(frozen=True)
class ListedWheel:
    """One `[wheels.NAME]`. Its first five fields are the options of `build`."""

    architecture: str
    vllm: str | None = None
    only: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    base_wheel: str | None = None
    gate: bool = True
    runner: str | None = None

    @property
    def options(self) -> str:
        """The options that have `gate` build this wheel, on a machine of its architecture."""
        given = {
            "--for": self.vllm,
            "--only": ",".join(self.only),
            "--without": ",".join(self.without),
            "--base-wheel": self.base_wheel,
        }
        return " ".join(shlex.join([option, value]) for option, value in given.items() if value)

    def request(self, fork: Fork) -> Request:
        """Return the same options for a build here. A base wheel's path starts at the fork."""
        base = self.base_wheel
        if base and not re.match(r"(?i)https?://", base):
            base = str(fork.root / base)
        return Request(self.vllm, self.only, self.without, base)


class GateJob(TypedDict):
    options: str
    runner: str


def load(fork: Fork) -> dict[str, ListedWheel] | None:
    """Return the listed wheels by name, or None if the fork has no such file."""
    if not (fork.patchset / FILE).exists():
        return None
    with toml_schema.read(read_at_most(fork.patchset / FILE), _NAME, FORMAT) as top:
        tables = top.table("wheels")
        wheels = {name: _wheel(tables.table(name)) for name in tables.values}
    if not any(wheel.gate for wheel in wheels.values()):
        raise ForkError(
            f"{_NAME} lists no wheel to be gated, and a release needs one.",
            "Add a table such as `[wheels.default]`, without `gate = false`.",
        )
    return wheels


def gate_jobs(fork: Fork, runners: list[str]) -> list[GateJob]:
    """Return each run of the gate that a release needs. `runners` are x86_64 machines."""
    jobs: list[GateJob] = []
    for name, wheel in (load(fork) or {"": ListedWheel(ARCHITECTURES[0])}).items():
        if not wheel.gate:
            continue
        if wheel.architecture != ARCHITECTURES[0] and not wheel.runner:
            raise ForkError(
                f"`wheels.{name}` in {_NAME} is for {wheel.architecture}, and names no runner.",
                "Set `runner` to the label of such a machine with a GPU, or set `gate = false`.",
            )
        for runner in [wheel.runner] if wheel.runner else runners:
            job = GateJob(options=wheel.options, runner=runner)
            if job not in jobs:
                jobs.append(job)
    return jobs


def _wheel(table: toml_schema.Table) -> ListedWheel:
    if table.values.get("only") == []:
        problem = f'`{table.prefix}only` is empty; for no feature, write only = ["{NO_FEATURE}"]'
        table.problems.append(problem)
    return ListedWheel(
        architecture=table.text("arch", _ARCHITECTURE, required=False) or ARCHITECTURES[0],
        vllm=table.text("for", _WORD, required=False),
        only=table.texts("only", _WORD),
        without=table.texts("without", _WORD),
        base_wheel=table.text("base-wheel", _LINE, required=False),
        gate=table.flag("gate", default=True),
        runner=table.text("runner", _LINE, required=False),
    )
