"""Decorators for the methods that make the replies of chat and completions."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from vllm.entrypoints.serve.engine.protocol import ErrorResponse, UsageInfo
from vllm.outputs import RequestOutput

from vllm_gemlite.timings import sse
from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.options import sends_timings
from vllm_gemlite.timings.timer import Counts, Timer, Timings

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.protocol import RequestResponseMetadata
    from vllm.entrypoints.openai.chat_completion.protocol import (
        ChatCompletionRequest,
        ChatCompletionResponse,
    )
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionResponse

    _ChatReply = Coroutine[Any, Any, ChatCompletionResponse | ErrorResponse]

_P = ParamSpec("_P")
_Output = TypeVar("_Output", RequestOutput, tuple[int, RequestOutput])
_Events = AsyncGenerator[str, None]
_STREAM_ARGUMENTS = "self", "request", "result_generator", "request_metadata"


def timed_chat(method: Callable[_P, _ChatReply]) -> Callable[_P, _ChatReply]:
    """Add `timings` to the reply of a coroutine that reads `result_generator` to its end."""
    bind = binder(method, "self", "result_generator")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> ChatCompletionResponse | ErrorResponse:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return await method(*args, **kwargs)
        timer = Timer()
        call["result_generator"] = _Observed(call["result_generator"], timer, every_output=True)
        reply = await method(**call)  # type: ignore[call-arg]
        if not isinstance(reply, ErrorResponse):
            _add_timings(reply, timer)
        return reply

    return timed


def timed_completion(method: Callable[_P, CompletionResponse]) -> Callable[_P, CompletionResponse]:
    """Add `timings` to the reply that a method makes of `final_res_batch`."""
    bind = binder(method, "self", "final_res_batch")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> CompletionResponse:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return method(*args, **kwargs)
        outputs: list[RequestOutput] = call["final_res_batch"]
        timer = Timer(len(outputs))
        for index, output in enumerate(outputs):
            timer.observe(output, index)
        reply = method(*args, **kwargs)
        _add_timings(reply, timer)
        return reply

    return timed


def timed_chat_stream(
    method: Callable[_P, _Events], like: Callable[..., object] | None = None
) -> Callable[_P, _Events]:
    """Add `timings` to a chat's server-sent events.

    For a method that takes `*args`, `like` is the one that gives their names.
    """
    bind = binder(like or method, *_STREAM_ARGUMENTS)

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Events:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return method(*args, **kwargs)
        return _call_with_timer(method, call, Timer())

    return timed


def timed_completion_stream(method: Callable[_P, _Events]) -> Callable[_P, _Events]:
    """Add `timings` to a completion's server-sent events."""
    bind = binder(method, *_STREAM_ARGUMENTS, "num_prompts")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Events:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return method(*args, **kwargs)
        return _call_with_timer(method, call, Timer(call["num_prompts"]))

    return timed


def _call_with_timer(method: Callable[..., _Events], call: dict[str, Any], timer: Timer) -> _Events:
    request: ChatCompletionRequest | CompletionRequest = call["request"]
    per_token = request.timings_per_token is True
    every_output = per_token or request.n not in (None, 1)
    call["result_generator"] = _Observed(call["result_generator"], timer, every_output)
    return _events_with_timings(method(**call), timer, call["request_metadata"], per_token)


async def _events_with_timings(
    events: _Events, timer: Timer, metadata: RequestResponseMetadata, per_token: bool
) -> _Events:
    # Once the engine is done the remaining events follow at once, so holding them back until we
    # know which is the last delays nothing.
    tail = []
    async with aclosing(events):
        async for event in events:
            if timer.finished:
                tail.append(event)
            elif per_token and sse.has_tokens(event) and (running := timer.so_far()):
                yield sse.with_timings(event, running)
            else:
                yield event
    timings = _final_timings(timer, metadata.final_usage_info)
    last = sse.last_json_event(tail)
    for position, event in enumerate(tail):
        if timings and (position == last or (per_token and sse.has_tokens(event))):
            yield sse.with_timings(event, timings)
        else:
            yield event


class _Observed(Generic[_Output]):
    """Passes on engine outputs, and shows a timer all of them or only the last of each prompt.

    It is not a generator, so it has nothing to close.
    """

    def __init__(self, outputs: AsyncIterator[_Output], timer: Timer, every_output: bool) -> None:
        self._next: Callable[[], Awaitable[_Output]] = aiter(outputs).__anext__
        self._timer = timer
        self._every_output = every_output

    def __aiter__(self) -> _Observed[_Output]:
        return self

    async def __anext__(self) -> _Output:
        item = await self._next()
        if isinstance(item, tuple):
            prompt, output = item
        else:
            prompt, output = 0, item
        if self._every_output or output.finished:
            self._timer.observe(output, prompt)
        return item


def _add_timings(reply: ChatCompletionResponse | CompletionResponse, timer: Timer) -> None:
    timings = _final_timings(timer, reply.usage)
    if timings:
        # An extra field, unlike a declared one, is never sent as null.
        reply.timings = timings  # type: ignore[union-attr]


def _final_timings(timer: Timer, usage: UsageInfo | None) -> Timings | None:
    if usage is None or not timer.finished:
        return None
    return timer.timings(Counts(usage.prompt_tokens, usage.completion_tokens or 0))
