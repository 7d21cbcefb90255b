"""Share one synchronous engine between streams, threads and `generate()`."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from typing_extensions import override
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_gemlite.host.fair_lock import FairLock

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


def _signature_of(
    method: Callable[_P, _Result],
) -> Callable[[Callable[..., _Result]], Callable[_P, _Result]]:
    """Return a decorator for an override that only passes its arguments on to `method`."""
    return lambda passes_on: functools.update_wrapper(passes_on, method)


class SharedEngine(LLMEngine):
    """The engine of every `LLM`: an `LLMEngine` that also serves streams.

    Whichever thread needs an output steps the engine, and queues the other outputs for their
    readers. `step()` and `has_unfinished_requests()` hide the streams from the rest of `LLM`.
    """

    @_signature_of(LLMEngine.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.init_streams()
        super().__init__(*args, **kwargs)

    def init_streams(self) -> None:
        """Set up what this class adds to `LLMEngine`."""
        self._lock = FairLock()
        self._streams: dict[str, deque[RequestOutput]] = {}
        self._other_outputs: list[RequestOutput | PoolingRequestOutput] = []
        self._streams_to_abort: deque[str] = deque()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads away from the engine for the length of a `with` block."""
        with self._lock.held():
            self._abort_closed_streams()
            yield

    @override
    @_signature_of(LLMEngine.add_request)
    def add_request(self, *args: Any, **kwargs: Any) -> str:
        with self.locked():
            return super().add_request(*args, **kwargs)

    @override
    def abort_request(self, request_ids: list[str], internal: bool = False) -> None:
        with self.locked():
            super().abort_request(request_ids, internal)

    @override
    def step(self) -> list[RequestOutput | PoolingRequestOutput]:
        with self.locked():
            if not self._other_outputs:
                self._step_and_queue()
            outputs, self._other_outputs = self._other_outputs, []
        return outputs

    @override
    def has_unfinished_requests(self) -> bool:
        with self.locked():
            if self._other_outputs:
                return True
            if not self._streams:
                return super().has_unfinished_requests()
            unfinished = self.output_processor.external_req_ids
            return any(request_id not in self._streams for request_id in unfinished)

    def open_stream(
        self,
        request_id: str,
        prompt: EngineInput,
        params: SamplingParams,
        lora_request: LoRARequest | None,
        priority: int,
    ) -> deque[RequestOutput]:
        """Add a request, and return the queue that will get its outputs."""
        with self.locked():
            self.add_request(
                request_id, prompt, params, lora_request=lora_request, priority=priority
            )
            outputs = self._streams[request_id] = deque[RequestOutput]()
        return outputs

    def wait_for_output(self, request_id: str, outputs: deque[RequestOutput]) -> None:
        """Step the engine until the stream's queue has an output, or none will come."""
        while not outputs and request_id in self._streams:
            with self.locked():
                if outputs or request_id not in self._streams:
                    return
                if request_id in self.output_processor.external_req_ids:
                    self._step_and_queue()
                else:
                    del self._streams[request_id]

    def close_stream(self, request_id: str) -> None:
        """Abort a stream's request, once the step under way has ended."""
        self._streams_to_abort.append(request_id)
        with self._lock.held():
            self._abort_closed_streams()

    def close_stream_soon(self, request_id: str) -> None:
        """Abort a stream's request now if the engine is free, or else at its next use.

        This is for the garbage collector, which may run in the middle of a step and cannot wait.
        """
        self._streams_to_abort.append(request_id)
        self._lock.run_if_free(self._abort_closed_streams)

    def _abort_closed_streams(self) -> None:
        while self._streams_to_abort:
            request_id = self._streams_to_abort.popleft()
            if self._streams.pop(request_id, None) is not None:
                super().abort_request([request_id])

    def _step_and_queue(self) -> None:
        for output in super().step():
            if output.request_id not in self._streams:
                self._other_outputs.append(output)
                continue
            assert isinstance(output, RequestOutput)
            self._streams[output.request_id].append(output)
            if output.finished:
                del self._streams[output.request_id]
