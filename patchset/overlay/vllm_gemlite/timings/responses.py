"""Hooks for `/v1/responses`, where built-in tools can make several turns of one request."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, ParamSpec

from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.options import sends_timings
from vllm_gemlite.timings.replies import timings_in, with_timings
from vllm_gemlite.timings.timer import Counts, Timer

if TYPE_CHECKING:
    from vllm.entrypoints.openai.responses.context import ConversationContext
    from vllm.entrypoints.openai.responses.protocol import (
        ResponsesRequest,
        ResponsesResponse,
        StreamingResponsesResponse,
    )
    from vllm.outputs import RequestOutput

    _Reply = Coroutine[Any, Any, ResponsesResponse | ErrorResponse]
    _Events = AsyncGenerator[StreamingResponsesResponse, None]

_P = ParamSpec("_P")


def observe_turn(context: ConversationContext, output: RequestOutput) -> None:
    """Show an output to the request's timer, if it has one. Each turn counts as a prompt."""
    if context.timer is not None and (output.finished or context.timer.per_token):
        context.timer.observe(output, output.request_id)


def timed_reply(method: Callable[_P, _Reply]) -> Callable[_P, _Reply]:
    """Add `timings` to the response that is returned, stored, or sent in a stream's last event."""
    bind = binder(method, "self", "context")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> ResponsesResponse | ErrorResponse:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return await method(*args, **kwargs)
        timer = _ensure_timer(call["context"])
        response = await method(*args, **kwargs)
        if isinstance(response, ErrorResponse) or response.usage is None:
            return response
        counts = Counts(response.usage.input_tokens, response.usage.output_tokens)
        return with_timings(response, timer.timings(counts))

    return timed


def timed_stream(method: Callable[_P, _Events]) -> Callable[_P, _Events]:
    """Time a stream, and add the values so far to its events if the request asks for them."""
    bind = binder(method, "self", "request", "context")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Events:
        call = bind(*args, **kwargs)
        events = method(*args, **kwargs)
        if not sends_timings(call["self"]):
            return events
        request: ResponsesRequest = call["request"]
        timer = _ensure_timer(call["context"])
        timer.per_token = request.timings_per_token is True
        return _with_running_timings(events, timer) if timer.per_token else events

    return timed


def add_to_last_event(event: StreamingResponsesResponse) -> None:
    """Copy `timings` from the response in a stream's last event to the event's top level.

    llama-swap reads only the top level, and `openai`'s stream helper keeps only the response.
    """
    if event.type == "response.completed" or event.type == "response.incomplete":
        with_timings(event, timings_in(event.response))


def _ensure_timer(context: ConversationContext) -> Timer:
    if context.timer is None:
        context.timer = Timer()
    return context.timer


async def _with_running_timings(events: _Events, timer: Timer) -> _Events:
    async with aclosing(events):
        async for event in events:
            if event.type.endswith(".delta"):
                yield with_timings(event, timer.so_far())
            else:
                yield event
