"""Run commands side by side under a deadline, and write each outcome down as it comes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

PASSED, FAILED, OUT_OF_TIME = "passed", "failed", "out of time"


@dataclass
class Jobs:
    folder: Path
    """Gets `NAME.log` for each job, and summary.json."""
    outcomes: dict[str, dict[str, object]] = field(default_factory=dict)

    def run(self, commands: Mapping[str, Sequence[str]], seconds: float) -> set[str]:
        """Run Python with each list of arguments. Returns the names of those that passed."""
        started, running = time.monotonic(), {}
        try:
            for name, arguments in commands.items():
                with (self.folder / f"{name}.log").open("w") as log:
                    running[name] = subprocess.Popen(
                        [sys.executable, "-u", *arguments],
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
            while running and time.monotonic() - started < seconds:
                time.sleep(0.1)
                for name in [name for name, job in running.items() if job.poll() is not None]:
                    job = running.pop(name)
                    self._finish(name, job, FAILED if job.returncode else PASSED, started)
        finally:
            for name, job in running.items():
                self._finish(name, job, OUT_OF_TIME, started)
        return {name for name in commands if self.outcomes[name]["outcome"] == PASSED}

    def fail(self, name: str, reason: str) -> None:
        """Record a job that cannot start."""
        (self.folder / f"{name}.log").write_text(f"{reason}\n")
        self._record(name, FAILED, 0)

    def all_passed(self) -> bool:
        return all(each["outcome"] == PASSED for each in self.outcomes.values())

    def _finish(
        self, name: str, job: subprocess.Popen[bytes], outcome: str, started: float
    ) -> None:
        """A job's children would keep the GPU from the next, so its whole group ends with it."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()
        self._record(name, outcome, round(time.monotonic() - started))

    def _record(self, name: str, outcome: str, seconds: int) -> None:
        self.outcomes[name] = {"outcome": outcome, "seconds": seconds}
        (self.folder / "summary.json").write_text(json.dumps(self.outcomes, indent=1))
        lines = (self.folder / f"{name}.log").read_text(errors="replace").splitlines()
        print(
            f"{name}: {outcome} after {seconds} s. {lines[-1][:200] if lines else ''}", flush=True
        )
