"""Share one synchronous engine between streams, threads and `generate()`."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any


class Switchboard:
    """Whoever needs an output steps the engine, and files the other outputs for their owners.

    It takes over the engine's methods that `LLM` drives, so that the rest of `LLM` sees neither
    the streams' requests nor their outputs.
    """

    def __init__(self, engine: Any) -> None:
        self._processor = engine.output_processor
        self._step, self._add, self._abort = engine.step, engine.add_request, engine.abort_request
        self._has_unfinished = engine.has_unfinished_requests
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._streams: dict[str, deque[Any]] = {}
        self._others: list[Any] = []
        self._abandoned: deque[str] = deque()
        engine.step = self._step_for_others
        engine.has_unfinished_requests = self._others_are_unfinished
        engine.add_request = self._taking_turns(self._add)
        engine.abort_request = self._taking_turns(self._abort)

    def open(self, name: str, render: Callable[[], dict[str, Any]]) -> deque[Any]:
        """`render` gives the arguments of `add_request`. Tokenizers are not thread-safe."""
        with self._turn():
            self._add(name, **render())
            outputs = self._streams[name] = deque[Any]()
        return outputs

    def fill(self, name: str, outputs: deque[Any]) -> None:
        """Returns when there is an output, or none will come."""
        while not outputs and name in self._streams:
            with self._turn():
                if outputs:
                    return
                if name in self._streams and name in self._processor.external_req_ids:
                    self._advance()
                else:
                    self._streams.pop(name, None)

    def close(self, name: str) -> None:
        self._abandoned.append(name)
        with self._turn():
            pass

    def abandon(self, name: str) -> None:
        """For the garbage collector, which may run in the middle of a turn and cannot wait."""
        self._abandoned.append(name)
        if self._lock.acquire(blocking=False):
            try:
                self._abort_abandoned()
            finally:
                self._lock.release()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        # Without the turnstile, a thread that steps in a loop would retake the lock every time.
        with self._turnstile:
            self._lock.acquire()
        try:
            self._abort_abandoned()
            yield
        finally:
            self._lock.release()

    def _taking_turns(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def in_turn(*args: Any, **kwargs: Any) -> Any:
            with self._turn():
                return method(*args, **kwargs)

        return in_turn

    def _abort_abandoned(self) -> None:
        while self._abandoned:
            if self._streams.pop(name := self._abandoned.popleft(), None) is not None:
                self._abort([name])

    def _advance(self) -> None:
        for output in self._step():
            if (outputs := self._streams.get(output.request_id)) is None:
                self._others.append(output)
                continue
            outputs.append(output)
            if output.finished:
                del self._streams[output.request_id]

    def _step_for_others(self) -> list[Any]:
        with self._turn():
            if not self._others:
                self._advance()
            outputs, self._others = self._others, []
        return outputs

    def _others_are_unfinished(self) -> bool:
        with self._turn():
            if self._others:
                return True
            if not self._streams:
                return bool(self._has_unfinished())
            return any(name not in self._streams for name in self._processor.external_req_ids)
