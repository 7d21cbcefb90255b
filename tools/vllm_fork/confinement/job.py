"""Run a command that can write only where it is allowed, within limits, and leaves no process."""

import functools
import os
import sys
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from vllm_fork import process, records
from vllm_fork.errors import ForkError

MAX_OUTPUT_BYTES = 16 * 2**20


class Limit(Enum):
    TIME = "time"
    OUTPUT = "output"


@dataclass(frozen=True)
class Job:
    command: list[str]
    env: dict[str, str]
    cwd: str
    seconds: int
    writable: list[str] | None
    """Real paths of folders. None leaves the command unconfined."""
    mounts: dict[str, str] = field(default_factory=dict)
    """Folders, each with the writable one that the command finds there. See `can_mount`."""


@dataclass
class Outcome:
    status: int = 0
    exceeded: Limit | None = None
    output: str = ""
    """The end of its stdout and stderr."""
    blocked: list[str] = field(default_factory=list)
    """The real paths that it was kept from changing."""
    left_running: list[str] = field(default_factory=list)
    """The names of the processes that outlived it, and were killed."""


def run(job: Job, log: Path) -> Outcome:
    """Run a job under a supervisor, which ends it even if this process is killed."""
    launcher = _find_launcher() if job.mounts else ()
    command = [*launcher, sys.executable, "-P", "-m", "vllm_fork.confinement.supervisor"]
    reply = b""
    with process.daemon(command, env=os.environ, cwd=Path.cwd(), log=log) as (requests, replies):
        requests.write(records.encode(job) + b"\n")
        requests.flush()
        reply = replies.readline()
    if not reply:
        cause = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise ForkError(f"The supervisor of {job.command[0]} has died: {cause or 'it was killed'}.")
    return records.decode(reply, Outcome, "The supervisor's reply", "")


def can_mount() -> bool:
    """Return whether a job can have mounts, which need a namespace."""
    return bool(_find_launcher())


@functools.cache
def _find_launcher() -> tuple[str, ...]:
    """Anyone but root needs a user namespace as well."""
    for launcher in ("unshare", "--mount"), ("unshare", "--mount", "--map-root-user"):
        try:
            process.run([*launcher, "true"])
        except ForkError:
            continue
        return launcher
    return ()
