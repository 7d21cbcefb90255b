"""Run actions on an engine one at a time, and never leave one half done because of Ctrl-C.

An exception from a signal handler can come between any two lines: between the frames of a message
to the engine's process, inside a queue's lock, or between scheduling a step and running it.
"""

import contextvars
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from vllm_gemlite.host.interrupts import run_uninterrupted

_Result = TypeVar("_Result")
_CHECK_SECONDS = 1


class Runner(Protocol):
    """Gives threads their turns at an engine."""

    def run(self, action: Callable[[], _Result]) -> _Result:
        """Wait for a turn, and return the result of `action`. An action may call this again."""

    def run_soon(self, action: Callable[[], None]) -> None:
        """Run `action` if that takes no waiting. This is safe in the middle of another action."""

    def is_inside(self) -> bool:
        """Return whether this thread is in the middle of an action."""


class CallerRunner:
    """Runs an action in the caller's thread, under a lock, with exceptions from signals held back.

    This is for a model in our process, since torch keeps its device, stream and profiler by thread.
    """

    def __init__(self) -> None:
        # Only a `with` on one of the interpreter's own locks is sure to release it.
        self._lock = threading.RLock()
        self._next_in_line = threading.RLock()
        self._owner: int | None = None

    def run(self, action: Callable[[], _Result]) -> _Result:
        if self.is_inside():
            return action()
        return run_uninterrupted(lambda: self._run_in_turn(action))

    def run_soon(self, action: Callable[[], None]) -> None:
        if self._owner is None:
            self.run(action)

    def is_inside(self) -> bool:
        return self._owner == threading.get_ident()

    def _run_in_turn(self, action: Callable[[], _Result]) -> _Result:
        with self._next_in_line, self._lock:
            pass  # A thread that steps in a loop must not take the lock ahead of one that waits.
        with self._lock:
            try:
                self._owner = threading.get_ident()
                return action()
            finally:
                self._owner = None


class _Job(Generic[_Result]):
    """An action and its outcome. A `Future` has a lock that an interrupt could leave taken."""

    result: _Result

    def __init__(self, action: Callable[[], _Result]) -> None:
        self._action, self._context = action, contextvars.copy_context()
        self.errors: list[BaseException] = []
        self.done = threading.Lock()
        self.done.acquire()

    def run(self) -> None:
        try:
            self.result = self._context.run(self._action)
        except BaseException as error:
            self.errors.append(error)
        del self._action, self._context  # They keep the engine alive.
        self.done.release()


class ThreadRunner:
    """Runs actions in order on a thread of its own, which no interrupt of a caller reaches.

    `ensure_alive` raises if the engine is gone, so that nobody waits for it any longer.
    """

    def __init__(self, ensure_alive: Callable[[], None]) -> None:
        self._ensure_alive = ensure_alive
        self._jobs: queue.SimpleQueue[_Job[Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=_run_jobs, args=[self._jobs], name="SharedEngine", daemon=True
        )
        self._thread.start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def run(self, action: Callable[[], _Result]) -> _Result:
        if self.is_inside() or sys.is_finalizing():  # By then, daemon threads have stopped.
            return action()
        job = _Job(action)
        self._jobs.put(job)
        while not job.done.acquire(timeout=_CHECK_SECONDS):
            self._ensure_alive()
        if job.errors:
            raise job.errors.pop()
        return job.result

    def run_soon(self, action: Callable[[], None]) -> None:
        self._jobs.put(_Job(action))

    def is_inside(self) -> bool:
        return threading.get_ident() == self._thread.ident


def _run_jobs(jobs: queue.SimpleQueue[_Job[Any] | None]) -> None:
    while job := jobs.get():
        job.run()
        del job
