"""A lock that threads take in turn."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class FairLock:
    """A reentrant lock that a thread cannot take twice in a row while another waits for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_in_line = threading.Lock()
        self._owner: int | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold the lock for the length of a `with` block."""
        if self._owner == threading.get_ident():
            yield
            return
        with self._next_in_line:
            self._lock.acquire()
        try:
            self._owner = threading.get_ident()
            yield
        finally:
            self._owner = None
            self._lock.release()

    def run_if_free(self, action: Callable[[], None]) -> None:
        """Run `action` under the lock, unless a thread holds it, be that this one."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._owner = threading.get_ident()
            action()
        finally:
            self._owner = None
            self._lock.release()
