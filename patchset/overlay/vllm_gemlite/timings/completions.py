"""Decorators for the methods that make the replies of chat and completions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, ParamSpec

from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.observed import Observed, observe_each
from vllm_gemlite.timings.options import sends_timings
from vllm_gemlite.timings.replies import with_timings, with_timings_of
from vllm_gemlite.timings.sse import Events, timed_events
from vllm_gemlite.timings.timer import Timer

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.protocol import RequestResponseMetadata
    from vllm.entrypoints.openai.chat_completion.protocol import (
        ChatCompletionRequest,
        ChatCompletionResponse,
    )
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionResponse

    _Chat = ChatCompletionResponse | ErrorResponse
    _ChatReply = Coroutine[Any, Any, _Chat]

_P = ParamSpec("_P")
_STREAM_ARGUMENTS = "self", "request", "result_generator", "request_metadata"
_USAGE_CHUNK = '"choices":[],'


def timed_chat(method: Callable[_P, _ChatReply]) -> Callable[_P, _ChatReply]:
    """Add `timings` to the reply of a coroutine that reads `result_generator` to its end."""
    bind = binder(method, "self", "result_generator")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Chat:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return await method(*args, **kwargs)
        timer = Timer()
        call["result_generator"] = Observed(call["result_generator"], timer, every_output=True)
        return _chat_with_timings(await method(**call), timer)  # type: ignore[call-arg]

    return timed


def timed_batch_chat(method: Callable[_P, _ChatReply]) -> Callable[_P, _ChatReply]:
    """Add `timings` to the reply of a coroutine that reads each of `generators` to its end."""
    bind = binder(method, "self", "generators")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Chat:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return await method(*args, **kwargs)
        timer = Timer(len(call["generators"]))
        call["generators"] = observe_each(call["generators"], timer)
        return _chat_with_timings(await method(**call), timer)  # type: ignore[call-arg]

    return timed


def timed_completion(method: Callable[_P, CompletionResponse]) -> Callable[_P, CompletionResponse]:
    """Add `timings` to the reply that a method makes of `final_res_batch`."""
    bind = binder(method, "self", "final_res_batch")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> CompletionResponse:
        call = bind(*args, **kwargs)
        reply = method(*args, **kwargs)
        if not sends_timings(call["self"]):
            return reply
        return with_timings_of(reply, call["final_res_batch"], reply.usage)

    return timed


def timed_chat_stream(
    method: Callable[_P, Events],
    like: Callable[..., object] | None = None,
    usage_event: str | None = _USAGE_CHUNK,
) -> Callable[_P, Events]:
    """Add `timings` to a chat's server-sent events.

    For a method that takes `*args`, `like` is the one that gives their names. `timed_events`
    describes `usage_event`.
    """
    bind = binder(like or method, *_STREAM_ARGUMENTS)

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> Events:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return method(*args, **kwargs)
        return _call_with_timer(method, call, Timer(), usage_event)

    return timed


def timed_completion_stream(method: Callable[_P, Events]) -> Callable[_P, Events]:
    """Add `timings` to a completion's server-sent events."""
    bind = binder(method, *_STREAM_ARGUMENTS, "num_prompts")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> Events:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return method(*args, **kwargs)
        return _call_with_timer(method, call, Timer(call["num_prompts"]), usage_event=None)

    return timed


def _chat_with_timings(reply: _Chat, timer: Timer) -> _Chat:
    if isinstance(reply, ErrorResponse):
        return reply
    return with_timings(reply, timer.final(reply.usage))


def _call_with_timer(
    method: Callable[..., Events], call: dict[str, Any], timer: Timer, usage_event: str | None
) -> Events:
    request: ChatCompletionRequest | CompletionRequest = call["request"]
    metadata: RequestResponseMetadata = call["request_metadata"]
    per_token = request.timings_per_token is True
    every_output = per_token or request.n not in (None, 1)
    call["result_generator"] = Observed(call["result_generator"], timer, every_output)
    return timed_events(
        method(**call),
        timer,
        lambda: timer.final(metadata.final_usage_info),
        per_token=per_token,
        usage_event=usage_event,
    )
