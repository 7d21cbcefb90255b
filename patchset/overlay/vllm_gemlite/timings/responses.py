"""Hooks for `/v1/responses`, where built-in tools can make several turns of one request."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, ParamSpec, TypeVar

from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.switch import is_on
from vllm_gemlite.timings.timer import Counts, Timer

_P = ParamSpec("_P")
_Reply = TypeVar("_Reply")

_LAST_EVENTS = ("response.completed", "response.incomplete")


def observe_turn(context: Any, output: Any) -> None:
    if (timer := getattr(context, "timer", None)) is not None:
        timer.observe(output, output.request_id)


def timed_response(
    method: Callable[_P, Coroutine[Any, Any, _Reply]],
) -> Callable[_P, Coroutine[Any, Any, _Reply]]:
    bind = binder(method, "request", "context")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Reply:
        call = bind(*args, **kwargs)
        # A stream nests this reply in its last event, and `timings` belongs at the top.
        if call["request"].stream or not is_on(args[0]):
            return await method(*args, **kwargs)
        timer = call["context"].timer = Timer()
        response = await method(*args, **kwargs)
        _stamp(response, response, timer)
        return response

    return timed


def timed_response_stream(
    method: Callable[_P, AsyncGenerator[Any, None]],
) -> Callable[_P, AsyncGenerator[Any, None]]:
    bind = binder(method, "request", "context")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> AsyncGenerator[Any, None]:
        stream = method(*args, **kwargs)
        if not is_on(args[0]):
            return stream
        call = bind(*args, **kwargs)
        timer = call["context"].timer = Timer()
        return _stamp_stream(stream, timer, call["request"].timings_per_token is True)

    return timed


async def _stamp_stream(
    stream: AsyncGenerator[Any, None], timer: Timer, per_token: bool
) -> AsyncGenerator[Any, None]:
    async with aclosing(stream):
        async for event in stream:
            if event.type in _LAST_EVENTS:
                _stamp(event, event.response, timer)
            elif per_token and event.type.endswith(".delta") and (timings := timer.so_far()):
                event.timings = timings
            yield event


def _stamp(carrier: Any, response: Any, timer: Timer) -> None:
    usage = getattr(response, "usage", None)
    if usage and (timings := timer.timings(Counts(usage.input_tokens, usage.output_tokens))):
        carrier.timings = timings
