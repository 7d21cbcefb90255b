"""Make each blocking call of `LLM` see its own requests alone, and abort them if it fails."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from typing_extensions import override
from vllm.entrypoints.pooling.offline import PoolingOfflineMixin

from vllm_gemlite.host.shared_engine import Reader, SharedEngine

if TYPE_CHECKING:
    from vllm.inputs import EngineInput
    from vllm.lora.request import LoRARequest
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams

_Method = TypeVar("_Method", bound=Callable[..., Any])
_ADD_SECONDS = 0.05
"""How long a call may go on adding prompts before other threads, or Ctrl-C, get a turn."""


def _adds_and_waits(method: _Method) -> _Method:
    """Return `method` with a reader of its own for each call."""

    @functools.wraps(method)
    def call(self: IsolatedCallsMixin, *args: Any, **kwargs: Any) -> Any:
        reader = Reader()
        try:
            return reader.run(lambda: method(self, *args, **kwargs))
        finally:
            if reader.request_ids and isinstance(self.llm_engine, SharedEngine):
                self.llm_engine.close(reader)

    return cast(_Method, call)


def _waits(method: _Method) -> _Method:
    """Return `method` such that, outside any other call, it takes over what was enqueued."""

    @functools.wraps(method)
    def call(self: IsolatedCallsMixin, *args: Any, **kwargs: Any) -> Any:
        engine, reader = self.llm_engine, Reader()
        if not isinstance(engine, SharedEngine) or engine.reader is not engine.common:
            return method(self, *args, **kwargs)
        try:
            engine.hand_over(engine.common, reader)
            return reader.run(lambda: method(self, *args, **kwargs))
        except BaseException:
            engine.close(reader)
            raise

    return cast(_Method, call)


class IsolatedCallsMixin(PoolingOfflineMixin):
    """The first base of `LLM`. It wraps the methods through which every call reaches the engine."""

    _run_completion = _adds_and_waits(PoolingOfflineMixin._run_completion)
    _run_chat = _adds_and_waits(PoolingOfflineMixin._run_chat)
    _render_and_run_requests = _adds_and_waits(PoolingOfflineMixin._render_and_run_requests)
    _run_tiling_engine = _adds_and_waits(PoolingOfflineMixin._run_tiling_engine)
    _run_engine = _waits(PoolingOfflineMixin._run_engine)

    @override
    def _render_and_add_requests(
        self,
        prompts: Iterable[EngineInput],
        params: Sequence[SamplingParams | PoolingParams],
        *,
        lora_requests: Sequence[LoRARequest | None] | None = None,
        priorities: Sequence[int] | None = None,
    ) -> list[str]:
        """Add all of the requests or none.

        `prompts` renders as it is read. A prompt is rendered and added in one action, since the
        renderer's cache of images must see them in the order in which the core does.
        """
        add = super()._render_and_add_requests
        engine, reader = self.llm_engine, Reader()
        if not isinstance(engine, SharedEngine):
            return add(prompts, params, lora_requests=lora_requests, priorities=priorities)
        remaining = iter(prompts)
        added: list[str] = []

        def add_some() -> list[str]:
            done = len(added)
            return add(
                _for_a_while(remaining),
                params[done:],
                lora_requests=None if lora_requests is None else lora_requests[done:],
                priorities=None if priorities is None else priorities[done:],
            )

        try:
            while request_ids := engine.run(lambda: reader.run(add_some)):
                added += request_ids
            engine.hand_over(reader, engine.reader)
            return added
        except BaseException:
            engine.close(reader)
            raise


def _for_a_while(prompts: Iterator[EngineInput]) -> Iterator[EngineInput]:
    """Yield prompts for `_ADD_SECONDS`, and at least one if any is left."""
    deadline = time.monotonic() + _ADD_SECONDS
    for prompt in prompts:
        yield prompt
        if time.monotonic() > deadline:
            return
