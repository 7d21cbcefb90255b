"""Share one synchronous engine between streams, threads and `generate()`."""

import contextlib
import contextvars
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar, cast

from typing_extensions import override
from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_gemlite.host import interrupts
from vllm_gemlite.host.cores import core_of

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_Method = TypeVar("_Method", bound=Callable[..., Any])
_Output = RequestOutput | PoolingRequestOutput


@dataclass(eq=False)
class Reader:
    """A call or a stream: its unfinished requests, and the outputs that it has yet to take."""

    request_ids: set[str] = field(default_factory=set)
    outputs: deque[_Output] = field(default_factory=deque)
    error: BaseException | None = None
    """Why its requests were aborted, when a step failed in another reader's turn."""
    watchers: list[weakref.ref[object]] = field(default_factory=list)
    """Their callbacks close it when its stream is dropped."""

    def run(self, action: Callable[[], _Result]) -> _Result:
        """Run `action`, in which the engine shows this reader's requests alone and adds to them."""
        context = contextvars.copy_context()
        context.run(_current.set, self)
        return context.run(action)


_current = contextvars.ContextVar[Reader | None]("reader", default=None)


def _signature_of(
    method: Callable[_P, _Result],
) -> Callable[[Callable[..., _Result]], Callable[_P, _Result]]:
    """Return a decorator for an override that only passes its arguments on to `method`."""
    return lambda passes_on: functools.update_wrapper(passes_on, method)


def _in_turn(method: _Method) -> _Method:
    """Return `method` as one action of the engine's runner."""

    @functools.wraps(method)
    def in_turn(self: "SharedEngine", *args: Any, **kwargs: Any) -> Any:
        return self.run(lambda: method(self, *args, **kwargs))

    return cast(_Method, in_turn)


class SharedEngine(LLMEngine):
    """The engine of every `LLM`: an `LLMEngine` that keeps its callers apart.

    Each request has a reader. Whichever reader needs an output steps the engine, and queues the
    other outputs for theirs. What is added outside any call, or by `enqueue()`, has a common one.
    """

    _is_shared = False

    @_signature_of(LLMEngine.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._core = core_of(self.engine_core)
        self.common = Reader()
        self._readers: dict[str, Reader] = {}
        """By the caller's id of a request. Those of the common reader are not listed."""
        self._to_close: dict[Reader, object] = {}
        """A set of readers. It is a dict so that a weak reference's callback can add to it."""
        self._steps = 0
        self._stepper = threading.RLock()
        """Of the threads that need a step, one stands in the runner's line. The rest wait here."""
        self._is_shared = True
        if interrupts.host_stops_the_engine():
            self._core.ignore_interrupts()

    def run(self, action: Callable[[], _Result]) -> _Result:
        """Run `action` with no other thread at the engine, and with no interrupt in its middle."""
        if not self._is_shared or self._core.runner.is_inside():
            return action()

        def after_closing() -> _Result:
            self._close_readers()
            return action()

        return self._core.runner.run(after_closing)

    @property
    def reader(self) -> Reader:
        """The reader for which this code runs."""
        return _current.get() or self.common

    # Everything else that reaches the core.
    abort_request = _in_turn(LLMEngine.abort_request)
    add_lora = _in_turn(LLMEngine.add_lora)
    collective_rpc = _in_turn(LLMEngine.collective_rpc)
    get_supported_tasks = _in_turn(LLMEngine.get_supported_tasks)
    get_weight_version = _in_turn(LLMEngine.get_weight_version)
    is_sleeping = _in_turn(LLMEngine.is_sleeping)
    list_loras = _in_turn(LLMEngine.list_loras)
    pin_lora = _in_turn(LLMEngine.pin_lora)
    release_kv_cache_memory = _in_turn(LLMEngine.release_kv_cache_memory)
    remove_lora = _in_turn(LLMEngine.remove_lora)
    reset_encoder_cache = _in_turn(LLMEngine.reset_encoder_cache)
    reset_mm_cache = _in_turn(LLMEngine.reset_mm_cache)
    reset_prefix_cache = _in_turn(LLMEngine.reset_prefix_cache)
    set_weight_version = _in_turn(LLMEngine.set_weight_version)
    sleep = _in_turn(LLMEngine.sleep)
    start_profile = _in_turn(LLMEngine.start_profile)
    stop_profile = _in_turn(LLMEngine.stop_profile)
    wake_up = _in_turn(LLMEngine.wake_up)

    @override
    @_signature_of(LLMEngine.add_request)
    @_in_turn
    def add_request(self, request_id: str, *args: Any, **kwargs: Any) -> str:
        # vLLM registers a request before it sends it, and a caller may use an id twice.
        earlier = self._sequences([request_id])
        try:
            internal_id = super().add_request(request_id, *args, **kwargs)
        except BaseException:
            self._abort(self._sequences([request_id]) - earlier)
            raise
        self._assign(request_id, self.reader)
        return internal_id

    @override
    def step(self) -> list[_Output]:
        reader = self.reader
        self._wait_for_step(reader)
        return [reader.outputs.popleft() for _ in range(len(reader.outputs))]

    @override
    @_in_turn
    def has_unfinished_requests(self) -> bool:
        reader = self.reader
        if reader.outputs or reader.error:
            return True
        if self.output_processor.has_unfinished_requests() and not self._is_waiting(reader):
            return False
        return super().has_unfinished_requests()  # Data-parallel ranks agree on this.

    @override
    @_in_turn
    def get_num_unfinished_requests(self) -> int:
        if self.reader is self.common:
            return super().get_num_unfinished_requests()
        ready = sum(
            len(output.outputs) if isinstance(output, RequestOutput) else 1
            for output in self.reader.outputs
        )
        return ready + len(self._sequences(self.reader.request_ids))

    def wait_for_output(self, reader: Reader) -> None:
        """Step the engine until `reader` has an output, or none will come."""
        while not reader.outputs and (reader.request_ids or reader.error):
            self._wait_for_step(reader)

    @_in_turn
    def hand_over(self, giver: Reader, taker: Reader) -> None:
        """Make one reader's requests, and what has come of them, another's."""
        for request_id in list(self._unfinished(giver)):
            self._assign(request_id, taker)
        taker.outputs.extend(giver.outputs)
        taker.error = taker.error or giver.error
        self._forget(giver)

    def close(self, reader: Reader) -> None:
        """Abort a reader's requests and drop its outputs, once the step under way has ended."""
        self._to_close[reader] = None  # In case another interrupt comes before our turn.
        # An action that an interrupt left waiting in line may still add requests before this one.
        self.run(lambda: self._close(reader))

    def close_when_dropped(self, reader: Reader, stream: object) -> None:
        """Close a reader when `stream` is dropped: at once if the engine is free, else at next use.

        The garbage collector may run in the middle of a step, and cannot wait. An interrupt can end
        any callback that is written in Python, so one that is not makes sure of the next use.
        """
        mark = functools.partial(self._to_close.__setitem__, reader)

        def close_soon(_: object) -> None:
            if reader.request_ids:
                mark(None)
                self._core.runner.run_soon(self._close_readers)

        reader.watchers = [weakref.ref(stream, callback) for callback in (mark, close_soon)]

    def _close_readers(self) -> None:
        while self._to_close:
            reader, _ = self._to_close.popitem()
            self._close(reader)

    def _close(self, reader: Reader) -> None:
        sequences = self._sequences(reader.request_ids)
        reader.watchers.clear()
        self._forget(reader)
        self._abort(sequences)

    def _assign(self, request_id: str, reader: Reader) -> None:
        if owner := self._readers.pop(request_id, None):
            owner.request_ids.discard(request_id)
        if reader is not self.common:
            reader.request_ids.add(request_id)
            self._readers[request_id] = reader

    def _forget(self, reader: Reader) -> None:
        for request_id in list(reader.request_ids):
            self._assign(request_id, self.common)
        reader.outputs.clear()
        reader.error = None

    def _unfinished(self, reader: Reader) -> Iterable[str]:
        unfinished = self.output_processor.external_req_ids
        if reader is self.common:
            return (each for each in unfinished if each not in self._readers)
        return (each for each in reader.request_ids if each in unfinished)

    def _is_waiting(self, reader: Reader) -> bool:
        return any(True for _ in self._unfinished(reader))

    def _sequences(self, request_ids: Iterable[str]) -> set[str]:
        """Return the engine's own ids for these requests, one for each of their `n` sequences."""
        unfinished = self.output_processor.external_req_ids
        return {sequence for each in request_ids for sequence in unfinished.get(each, [])}

    def _abort(self, sequences: set[str]) -> None:
        """Abort sequences, and their parents, which vLLM would otherwise keep."""
        states = self.output_processor.request_states
        parents = {states[each].parent_req for each in sequences if each in states}
        super().abort_request(list(sequences), internal=True)
        super().abort_request([parent.request_id for parent in parents if parent], internal=True)

    def _wait_for_step(self, reader: Reader) -> None:
        """Return after a step in any thread, or at once if `reader` has outputs already."""
        steps = self._steps
        # Inside an action we cannot wait for the lock, since its holder is waiting for us.
        lock = contextlib.nullcontext() if self._core.runner.is_inside() else self._stepper
        should_wait = True
        while should_wait and not reader.outputs:
            with lock:
                should_wait = self._steps == steps and self.run(lambda: self._try_step(reader))
        if reader.error and not reader.outputs:
            error, reader.error = reader.error, None
            raise error

    def _try_step(self, reader: Reader) -> bool:
        """Take a step if the core is ready. Return whether `reader` still needs one."""
        if reader.outputs or reader.error:
            return False
        is_waiting = self._is_waiting(reader)
        if not is_waiting:
            self._forget(reader)  # It may have lost its requests to `abort_request`.
        had_common = len(self.output_processor.external_req_ids) > len(self._readers)
        try:
            if not self._core.wait_for_step():
                return is_waiting
            with self._core.stepping():
                outputs = super().step()
        except BaseException as error:
            self._fail_all(error, reader, had_common)
            raise
        for output in outputs:
            self._readers.get(output.request_id, self.common).outputs.append(output)
            if output.finished:
                self._assign(output.request_id, self.common)
        self._steps += 1
        return False

    def _fail_all(self, error: BaseException, stepper: Reader, had_common: bool) -> None:
        """Abort every request and tell its reader, since the step's outputs are lost."""
        readers = set(self._readers.values())
        if had_common or self._is_waiting(self.common):
            readers.add(self.common)
        if not isinstance(error, Exception):
            error = RuntimeError(f"Another call's {error!r} broke off a step of the engine.")
        for reader in readers - {stepper}:
            reader.error = error
        self._abort(set(self.output_processor.request_states))
