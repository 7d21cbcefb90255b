"""The time and memory of whole commands."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]
TOOLKIT: Command = (sys.executable, "-m", "vllm_fork")


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    """The peak resident size of the largest process, the command's children included."""
    cpu_seconds: float


def measure(*commands: Command, status: int | None = 0) -> Cost:
    """Run commands that must exit with `status`. With None, 0 and 1 will both do."""
    started, peak, busy = time.perf_counter(), 0, 0.0
    for command in commands:
        with tempfile.TemporaryFile() as log:
            child = subprocess.Popen(command, stdout=log, stderr=log)
            _, waited, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(waited)
            if child.returncode not in ((0, 1) if status is None else (status,)):
                log.seek(0)
                sys.exit(log.read().decode())
        peak = max(peak, usage.ru_maxrss)
        busy += usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - started, peak * 1024 / 1e6, busy)


def summarize(title: str, costs: list[Cost]) -> Cost:
    """Print and return the median times and the highest peak."""
    times = [cost.seconds for cost in costs]
    busy = statistics.median(cost.cpu_seconds for cost in costs)
    found = Cost(statistics.median(times), max(cost.megabytes for cost in costs), busy)
    spread = f"{min(times):.2f} to {max(times):.2f}"
    others = f"{busy:.2f} s of CPU, {found.megabytes:.0f} MB"
    print(f"{title:32} {found.seconds:6.2f} s ({spread}), {others}")
    return found
