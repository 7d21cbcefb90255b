"""Run test files in isolated workers, and make a result of every crash and hang too."""

import json
import select
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import process, scratch
from vllm_fork.errors import ForkError
from vllm_fork.gate import isolation
from vllm_fork.process import Pipes

PASSED, SKIPPED, FAILED = "passed", "skipped", "failed"
HUNG, CRASHED, VANISHED = "hung", "crashed", "vanished"
NOT_RUN = "not run"
FAILURES = (FAILED, "error")
"""The outcomes that pytest reports with an exception."""
UPSTREAM, PATCHED, OWN = "upstream", "patched", "own"

_LEAST_FREE_BYTES = 2**28
_MOST_RESTARTS = 2
_ORDERLY_STATUSES = (b"0", b"1", b"2", b"5")  # Pytest's 2 is a file that could not be collected.


@dataclass(frozen=True)
class TestResult:
    outcome: str
    seconds: float = 0
    message: str = ""
    line: int | None = None
    """Where in the test's file it failed."""
    varies: bool = False
    """Whether it has failed there with another message too."""


TestResults = dict[str, TestResult]
_Event = tuple[str, str, float, str, int | None]


@dataclass(frozen=True)
class TestJob:
    """One test file to run, or a part of it."""

    suite: str
    file: str
    only: tuple[str, ...] | None = None
    """The tests to run, or None for all that the file has."""
    without: tuple[str, ...] = ()

    @property
    def whole(self) -> "TestJob":
        return TestJob(self.suite, self.file)


@dataclass(frozen=True)
class Runner:
    """Runs test files on one installed wheel."""

    python: Path
    env: Mapping[str, str]
    roots: Mapping[str, Path]
    """Where each suite's files are."""
    logs: Path
    timeout: int
    workers: int = 1
    excluded: Sequence[str] = ()
    on_cpu: bool = False
    """With no GPU, a process can be forked safely, and no test needs cleaning up after."""
    writable: Sequence[Path] | None = ()
    """Where tests can write, beside their temporary folder and the logs. None is anywhere."""

    def run(self, jobs: Sequence[TestJob], report: Callable[[TestJob, TestResults], None]) -> None:
        """Run the jobs on the workers, and call `report` as each one ends."""
        self.logs.mkdir(parents=True, exist_ok=True)
        waiting, stop, one_at_a_time = deque(jobs), threading.Event(), threading.Lock()

        def work() -> None:
            try:
                with _Worker(self, stop) as worker:
                    while job := _pop_job(waiting):
                        results = worker.run(job)
                        with one_at_a_time:
                            report(job, results)
            except _Stopped:
                pass
            except BaseException:
                stop.set()
                raise

        with ThreadPoolExecutor(self.workers) as pool:
            try:
                for future in [pool.submit(work) for _ in range(self.workers)]:
                    future.result()
            finally:
                stop.set()


def _pop_job(waiting: deque[TestJob]) -> TestJob | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


class _Stopped(Exception):
    """The run is given up, and what this file has so far is no result."""


class _Worker(ExitStack):
    def __init__(self, runner: Runner, stop: threading.Event) -> None:
        super().__init__()
        self.runner, self.stop = runner, stop
        self.started: tuple[str, Pipes, Path] | None = None

    def run(self, job: TestJob) -> TestResults:
        """After a test that crashes or hangs, a new process goes on with the others."""
        results: TestResults = {}
        log = self.runner.logs / f"{job.suite}-{job.file.replace('/', '.')}.log"
        for _ in range(_MOST_RESTARTS + 1):
            events, status = self._attempt(job, [*job.without, *results], log)
            running = None
            for name, outcome, seconds, message, line in events:
                if outcome in ("started", "finished"):
                    running = name if outcome == "started" else None
                elif results.get(name, TestResult(PASSED)).outcome in (PASSED, SKIPPED):
                    results[name] = TestResult(outcome, seconds, message, line)
            _require_space(self.runner, results)
            if running is None and status in _ORDERLY_STATUSES and (events or status == b"5"):
                return results
            if status is None:
                fault = TestResult(HUNG, message=f"no end after {self.runner.timeout} seconds")
            else:
                ending = f"status {status.decode() or 'unknown'}: {_log_tail(log)}"
                fault = TestResult(CRASHED, message=f"pytest ended with {ending}")
            results[running or job.file] = fault
            if running is None:
                return results
        return results | {job.file: TestResult(CRASHED, message="given up after repeated faults")}

    def _attempt(
        self, job: TestJob, done: list[str], log: Path
    ) -> tuple[list[_Event], bytes | None]:
        """The events, and pytest's status: empty if the worker died, and None after a hang."""
        (questions, answers), tmp = self._pipes(job.suite)
        events = tmp / "events"
        events.write_bytes(b"")
        request = vars(job) | {"done": done, "events": str(events), "log": str(log)}
        request["excluded"] = self.runner.excluded
        request["skip_cleanup"] = self.runner.on_cpu and job.suite != OWN
        with suppress(BrokenPipeError):
            questions.write(json.dumps(request).encode() + b"\n")
            questions.flush()
        status, size, deadline = None, -1, 0.0
        while not self.stop.is_set():
            if select.select([answers], [], [], 0.2)[0]:
                status = answers.readline().strip()
                break
            if (grown := events.stat().st_size) != size:
                size, deadline = grown, time.monotonic() + self.runner.timeout
            elif time.monotonic() > deadline:
                break
        if self.stop.is_set():
            raise _Stopped
        found = list(_events(events))
        if not status:
            self._end()
        return found, status

    def _pipes(self, suite: str) -> tuple[Pipes, Path]:
        if not self.started or self.started[0] != suite:
            self._end()
            runner = self.runner
            tmp = self.enter_context(scratch.folder())
            writable = None if runner.writable is None else [*runner.writable, runner.logs]
            preloads = ["tests.conftest"] if runner.on_cpu and suite != OWN else []
            worker = process.daemon(
                [*isolation.launcher(tmp, writable), runner.python, isolation.WORKER, *preloads],
                env={**runner.env, "TMPDIR": str(tmp)},
                cwd=runner.roots[suite],
                log=runner.logs / "workers.log",
            )
            self.started = suite, self.enter_context(worker), tmp
        return self.started[1:]

    def _end(self) -> None:
        self.close()
        self.started = None


def _events(file: Path) -> Iterator[_Event]:
    for line in file.read_bytes().split(b"\n")[:-1]:  # A line that was cut off has no newline.
        yield json.loads(line)


def _log_tail(log: Path) -> str:
    text = log.read_bytes()[-600:].decode(errors="replace") if log.exists() else "see workers.log"
    return "\n".join(text.strip().splitlines()[-4:])


def _require_space(runner: Runner, results: TestResults) -> None:
    """A full disk fails the same tests on both wheels, which would look like agreement."""
    places = (runner.logs, Path(tempfile.gettempdir()), *runner.roots.values())
    full = [str(place) for place in places if shutil.disk_usage(place).free < _LEAST_FREE_BYTES]
    met = [name for name, result in results.items() if "[Errno 28]" in result.message]
    if full or met:
        where = f"at {full[0]}" if full else f"in {met[0]}"
        raise ForkError(f"The disk is full, {where}.", "Make room, and run the gate again.")
