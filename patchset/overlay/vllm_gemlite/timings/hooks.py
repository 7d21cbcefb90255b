"""Decorators for the methods that turn engine outputs into chat and completion replies."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, ParamSpec, TypeVar

from vllm_gemlite.timings import events
from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.switch import is_on
from vllm_gemlite.timings.timer import Counts, Timer, Timings

_P = ParamSpec("_P")
_Reply = TypeVar("_Reply")


def timed_reply(
    method: Callable[_P, Coroutine[Any, Any, _Reply]],
) -> Callable[_P, Coroutine[Any, Any, _Reply]]:
    """For a coroutine that reads `result_generator` to its end and returns a response."""
    bind = binder(method, "result_generator")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Reply:
        call, timer = bind(*args, **kwargs), Timer()
        if is_on(args[0]):
            call["result_generator"] = _Watched(call["result_generator"], timer, closely=True)
        return _stamp_reply(await method(**call), timer)  # type: ignore[call-arg]

    return timed


def timed_batch(method: Callable[_P, _Reply]) -> Callable[_P, _Reply]:
    """For a function that turns `final_res_batch`, one output per prompt, into a response."""
    bind = binder(method, "final_res_batch")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Reply:
        outputs = bind(*args, **kwargs)["final_res_batch"]
        timer = Timer(len(outputs))
        if is_on(args[0]):
            for index, output in enumerate(outputs):
                timer.observe(output, index)
        return _stamp_reply(method(*args, **kwargs), timer)

    return timed


def timed_stream(
    method: Callable[_P, AsyncGenerator[str, None]], like: Callable[..., object] | None = None
) -> Callable[_P, AsyncGenerator[str, None]]:
    """For a generator of server-sent events. `like` names the arguments of a `*args` method."""
    bind = binder(like or method, "request", "result_generator", "request_metadata")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> AsyncGenerator[str, None]:
        if not is_on(args[0]):
            return method(*args, **kwargs)
        call = bind(*args, **kwargs)
        request, timer = call["request"], Timer(call.get("num_prompts", 1))
        per_token = request.timings_per_token is True
        closely = per_token or request.n not in (None, 1)
        call["result_generator"] = _Watched(call["result_generator"], timer, closely)
        stream = method(**call)  # type: ignore[call-arg]
        return _stamp_stream(stream, timer, call["request_metadata"], per_token)

    return timed


async def _stamp_stream(
    stream: AsyncGenerator[str, None], timer: Timer, metadata: Any, per_token: bool
) -> AsyncGenerator[str, None]:
    # Once the engine is done the remaining events follow at once, so holding them back until we
    # know which is the last delays nothing.
    tail = []
    async with aclosing(stream):
        async for event in stream:
            if timer.finished:
                tail.append(event)
            elif per_token and events.has_tokens(event) and (timings := timer.so_far()):
                yield events.stamped(event, timings)
            else:
                yield event
    timings, last = _final(timer, metadata.final_usage_info), events.last_carrier(tail)
    for position, event in enumerate(tail):
        is_carrier = position == last or (per_token and events.has_tokens(event))
        yield events.stamped(event, timings) if timings and is_carrier else event


class _Watched:
    """Shows engine outputs to a timer: all of them, or only the last of each prompt.

    Not a generator, so it has nothing to close.
    """

    def __init__(self, outputs: AsyncIterator[Any], timer: Timer, closely: bool) -> None:
        self._next = aiter(outputs).__anext__
        self._timer = timer
        self._closely = closely

    def __aiter__(self) -> _Watched:
        return self

    async def __anext__(self) -> Any:
        item = await self._next()
        if type(item) is tuple:
            if self._closely or item[1].finished:
                self._timer.observe(item[1], item[0])
        elif self._closely or item.finished:
            self._timer.observe(item)
        return item


def _stamp_reply(reply: _Reply, timer: Timer) -> _Reply:
    """An extra field, unlike a declared one, is never sent as null. Errors have no usage."""
    if timings := _final(timer, getattr(reply, "usage", None)):
        reply.timings = timings  # type: ignore[attr-defined]
    return reply


def _final(timer: Timer, usage: Any) -> Timings | None:
    if usage is None or not timer.finished:
        return None
    return timer.timings(Counts(usage.prompt_tokens, usage.completion_tokens or 0))
