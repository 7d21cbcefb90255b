"""Decorators for the methods with which vLLM turns engine outputs into replies.

They find their arguments by name, and fail at import if upstream has renamed one.
"""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, ParamSpec, TypeVar

from vllm_gemlite.timings.timer import Timer, Timings

_P = ParamSpec("_P")
_Reply = TypeVar("_Reply")

_DATA = "data: "
_END = "}\n\n"


def timed_reply(
    method: Callable[_P, Coroutine[Any, Any, _Reply]],
) -> Callable[_P, Coroutine[Any, Any, _Reply]]:
    """For a coroutine that reads `result_generator` to its end and returns a response."""
    bind = _binder(method, "result_generator")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Reply:
        call, timer = bind(*args, **kwargs), Timer()
        if _is_wanted(args[0]):
            call["result_generator"] = _Watched(call["result_generator"], timer)
        return _stamp_reply(await method(**call), timer)  # type: ignore[call-arg]

    return timed


def timed_batch(method: Callable[_P, _Reply]) -> Callable[_P, _Reply]:
    """For a function that turns `final_res_batch`, one output per prompt, into a response."""
    bind = _binder(method, "final_res_batch")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Reply:
        outputs = bind(*args, **kwargs)["final_res_batch"]
        timer = Timer(len(outputs))
        if _is_wanted(args[0]):
            for index, output in enumerate(outputs):
                timer.observe(output, index)
        return _stamp_reply(method(*args, **kwargs), timer)

    return timed


def timed_stream(
    method: Callable[_P, AsyncGenerator[str, None]],
) -> Callable[_P, AsyncGenerator[str, None]]:
    """For a generator of server-sent events. The last JSON event gains `timings`."""
    bind = _binder(method, "result_generator", "request_metadata")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> AsyncGenerator[str, None]:
        call = bind(*args, **kwargs)
        timer = Timer(call.get("num_prompts", 1))
        if _is_wanted(args[0]):
            call["result_generator"] = _Watched(call["result_generator"], timer)
        # Once the engine is done the remaining events follow at once, so holding them back until
        # we know which is the last delays nothing.
        tail = []
        async with aclosing(method(**call)) as events:  # type: ignore[call-arg]
            async for event in events:
                if timer.finished:
                    tail.append(event)
                else:
                    yield event
        if timings := timer.timings(call["request_metadata"].final_usage_info):
            _stamp_last_event(tail, timings)
        for event in tail:
            yield event

    return timed


class _Watched:
    """Shows each engine output to a timer. Not a generator, so it has nothing to close."""

    def __init__(self, outputs: AsyncIterator[Any], timer: Timer) -> None:
        self._outputs = aiter(outputs)
        self._timer = timer

    def __aiter__(self) -> _Watched:
        return self

    async def __anext__(self) -> Any:
        item = await anext(self._outputs)
        index, output = item if isinstance(item, tuple) else (0, item)
        self._timer.observe(output, index)
        return item


def _binder(method: Callable[..., object], *needed: str) -> Callable[..., dict[str, Any]]:
    """A function that gives a call's arguments by name."""
    names = list(inspect.signature(method).parameters)
    if missing := [name for name in needed if name not in names]:
        raise TypeError(f"timings needs {method.__qualname__} to take {', '.join(missing)}")
    return lambda *args, **kwargs: dict(zip(names, args, strict=False), **kwargs)


def _is_wanted(server: object) -> bool:
    """Given vLLM's `metrics` and `timings` together, llama-swap shows a negative prompt speed."""
    return not getattr(server, "enable_per_request_metrics", False)


def _stamp_reply(reply: _Reply, timer: Timer) -> _Reply:
    """An extra field, unlike a declared one, is never sent as null. Errors have no usage."""
    if timings := timer.timings(getattr(reply, "usage", None)):
        reply.timings = timings  # type: ignore[attr-defined]
    return reply


def _stamp_last_event(events: list[str], timings: Timings) -> None:
    for position, event in reversed(list(enumerate(events))):
        if event.endswith(_END):
            if "error" not in json.loads(event.removeprefix(_DATA)):
                field = json.dumps(timings, separators=(",", ":"))
                events[position] = f'{event.removesuffix(_END)},"timings":{field}{_END}'
            return
