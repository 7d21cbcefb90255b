"""Put `timings` into server-sent events that are already text."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json

from vllm_gemlite.timings.timer import Timer, Timings

Events = AsyncGenerator[str, None]

_END = "}\n\n"
_USAGE = '"usage":{'


def at_top_level(text: str, timings: Timings | None) -> str:
    """Return a JSON object, or an event that ends in one, with `timings` as its last field."""
    if timings is None:
        return text
    start, brace, end = text.rpartition("}")
    return f"{start},{_field(timings)}{brace}{end}"


def in_usage(text: str, timings: Timings | None) -> str:
    """Return a JSON object with `timings` inside its `usage`."""
    if timings is None:
        return text
    return text.replace(_USAGE, f"{_USAGE}{_field(timings)},", 1)


async def with_final_timings(
    events: Events, timer: Timer, final: Callable[[], Timings | None]
) -> Events:
    """Yield the events, with `final()` in the last one that has JSON."""
    # Once the engine is done the remaining events follow at once, so holding them back until we
    # know which is the last delays nothing.
    tail = []
    async with aclosing(events):
        async for event in events:
            if timer.finished:
                tail.append(event)
            else:
                yield event
    last = _last_json_event(tail)
    if last is not None:
        tail[last] = at_top_level(tail[last], final())
    for event in tail:
        yield event


async def with_running_timings(events: Events, timer: Timer) -> Events:
    """Yield the events, with the values so far in each that brings tokens and has none."""
    async with aclosing(events):
        async for event in events:
            if event.endswith(_END) and _needs_running_timings(_data(event)):
                yield at_top_level(event, timer.so_far())
            else:
                yield event


def _field(timings: Timings) -> str:
    return f'"timings":{to_json(timings).decode()}'


def _last_json_event(events: list[str]) -> int | None:
    """Return the position of the last event with JSON, or None if that reports an error."""
    for position in reversed(range(len(events))):
        if events[position].endswith(_END):
            is_error = '"error"' in events[position] and "error" in _data(events[position])
            return None if is_error else position
    return None


def _needs_running_timings(data: dict[str, Any]) -> bool:
    """Return whether an event brings tokens and has no `timings`.

    A chat's opening role brings none, nor do Anthropic's block boundaries, usage or an error.
    """
    if "timings" in data:
        return False
    if "choices" not in data:
        return data.get("type") == "content_block_delta"
    deltas = [choice.get("delta", {}) for choice in data["choices"]]
    return any("role" not in delta or delta.get("content") for delta in deltas)


def _data(event: str) -> dict[str, Any]:
    data: dict[str, Any] = json.loads(event.partition("data: ")[2])
    return data
