"""A rebase as it was asked for, and the record that lets a later command go on with it."""

import base64
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from vllm_fork import storage
from vllm_fork.errors import ForkError
from vllm_fork.patchset import patch
from vllm_fork.patchset.config import Pin, Vendoring
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Patch
from vllm_fork.rebase.carry import Decision

FORMAT = 1


@dataclass(frozen=True)
class Stop:
    patch: str | None
    """None if every patch is carried, and the overlay is what is wrong."""
    head: str
    """The commit that was checked out in the workspace."""


@dataclass
class Job:
    command: str
    """`rebase`, `add` or `drop`."""
    source: Pin
    """What the patches were written for."""
    target: Pin
    origin: str
    """The state of the patchset at the start. If it changes, the job is over or void."""
    incoming: list[Patch] = field(default_factory=list)
    """For `add`: the patches to carry onto the series, instead of the series itself."""
    on_series: bool = False
    """Whether those were written on top of the series."""
    auto: bool = True
    verify: bool = True
    fix_imports: bool = False
    decisions: dict[str, Decision] = field(default_factory=dict)
    owns_workspace: bool = False
    stop: Stop | None = None
    """None while a command is at work, and so after one was killed."""

    @property
    def series(self) -> str:
        return self.target.name


def origin(fork: Fork, series: str) -> str:
    return storage.key(asdict(fork.pin(series)), fork.series(series).fingerprint)


def save(fork: Fork, job: Job) -> None:
    record = vars(job) | {
        "format": FORMAT,
        "source": asdict(job.source),
        "target": asdict(job.target),
        "incoming": {each.name: _packed(each.raw) for each in job.incoming},
        "decisions": {name: [d.parent, _packed(d.diff)] for name, d in job.decisions.items()},
        "stop": job.stop and asdict(job.stop),
    }
    storage.write(fork.rebase_record, json.dumps(record).encode())


def load(fork: Fork) -> Job | None:
    if not fork.rebase_record.exists():
        return None
    try:
        record = json.loads(fork.rebase_record.read_bytes())
        if record.pop("format") == FORMAT:
            incoming, decisions = record["incoming"].items(), record["decisions"].items()
            record |= {
                "source": _pin(record["source"]),
                "target": _pin(record["target"]),
                "incoming": [patch.parse(name, base64.b64decode(raw)) for name, raw in incoming],
                "decisions": {n: Decision(p, base64.b64decode(d)) for n, (p, d) in decisions},
                "stop": record["stop"] and Stop(**record["stop"]),
            }
            return Job(**record)
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise ForkError(
        f"{fork.rebase_record} is damaged, or was written by a newer vllm-fork.",
        "Upgrade vllm-fork, or delete that file to give up the rebase. The patchset is intact.",
    )


def _packed(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _pin(record: dict[str, Any]) -> Pin:
    if vendor := record["vendor"]:
        record["vendor"] = Vendoring(vendor["package"], vendor["into"], tuple(vendor["exclude"]))
    return Pin(**record)
