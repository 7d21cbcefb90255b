"""Hooks for `/v1/responses`, where built-in tools can make several turns of one request."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, ParamSpec

from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.options import sends_timings
from vllm_gemlite.timings.timer import Counts, Timer, Timings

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
    if context.timer is not None:
        context.timer.observe(output, output.request_id)


def timed_reply(method: Callable[_P, _Reply]) -> Callable[_P, _Reply]:
    """Add `timings` to a response that is not streamed."""
    bind = binder(method, "self", "request", "context")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> ResponsesResponse | ErrorResponse:
        call = bind(*args, **kwargs)
        request: ResponsesRequest = call["request"]
        # A stream nests this reply in its last event, and `timings` belongs at the top.
        if request.stream or not sends_timings(call["self"]):
            return await method(*args, **kwargs)
        timer = _start_timer(call["context"])
        response = await method(*args, **kwargs)
        if not isinstance(response, ErrorResponse):
            _add_timings(response, _final_timings(timer, response))
        return response

    return timed


def timed_stream(method: Callable[_P, _Events]) -> Callable[_P, _Events]:
    """Add `timings` to a response's events."""
    bind = binder(method, "self", "request", "context")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Events:
        call = bind(*args, **kwargs)
        events = method(*args, **kwargs)
        if not sends_timings(call["self"]):
            return events
        request: ResponsesRequest = call["request"]
        timer = _start_timer(call["context"])
        return _events_with_timings(events, timer, request.timings_per_token is True)

    return timed


def _start_timer(context: ConversationContext) -> Timer:
    context.timer = Timer()
    return context.timer


async def _events_with_timings(events: _Events, timer: Timer, per_token: bool) -> _Events:
    async with aclosing(events):
        async for event in events:
            if event.type == "response.completed" or event.type == "response.incomplete":
                _add_timings(event, _final_timings(timer, event.response))
            elif per_token and event.type.endswith(".delta"):
                _add_timings(event, timer.so_far())
            yield event


def _final_timings(timer: Timer, response: ResponsesResponse) -> Timings | None:
    if response.usage is None:
        return None
    return timer.timings(Counts(response.usage.input_tokens, response.usage.output_tokens))


def _add_timings(
    reply: ResponsesResponse | StreamingResponsesResponse, timings: Timings | None
) -> None:
    if timings:
        # An extra field, unlike a declared one, is never sent as null.
        reply.timings = timings  # type: ignore[union-attr]
