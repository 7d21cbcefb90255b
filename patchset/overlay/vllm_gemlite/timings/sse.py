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


async def timed_events(
    events: Events,
    timer: Timer,
    final: Callable[[], Timings | None],
    *,
    per_token: bool = False,
    usage_event: str | None = None,
) -> Events:
    """Yield the events, with `final()` at the top level of the last one that has JSON.

    A closing event that contains the text `usage_event` gets a copy inside its `usage`, which is
    what the stream helpers of client libraries keep. Proxies read only the top level.
    """
    # Once the engine is done the remaining events follow at once, so holding them back until we
    # know which is the last delays nothing.
    tail = []
    async with aclosing(events):
        async for event in events:
            if timer.finished:
                tail.append(event)
            elif per_token and _has_tokens(event) and (running := timer.so_far()):
                yield _at_top_level(event, _field(running))
            else:
                yield event
    last = _last_json_event(tail)
    if last is not None and (timings := final()):
        field = _field(timings)
        for position, event in enumerate(tail):
            if usage_event is not None and usage_event in event:
                tail[position] = event.replace(_USAGE, f"{_USAGE}{field},", 1)
            if position == last or (per_token and _has_tokens(event)):
                tail[position] = _at_top_level(tail[position], field)
    for event in tail:
        yield event


def _field(timings: Timings) -> str:
    return f'"timings":{to_json(timings).decode()}'


def _at_top_level(event: str, field: str) -> str:
    return f"{event.removesuffix(_END)},{field}{_END}"


def _last_json_event(events: list[str]) -> int | None:
    """Return the position of the last event with JSON, or None if that reports an error."""
    for position in reversed(range(len(events))):
        if events[position].endswith(_END):
            is_error = '"error"' in events[position] and "error" in _data(events[position])
            return None if is_error else position
    return None


def _has_tokens(event: str) -> bool:
    """Return whether the event brings tokens.

    A chat's opening role does not, nor do Anthropic's block boundaries, usage or an error.
    """
    if not event.endswith(_END):
        return False
    data = _data(event)
    if "choices" not in data:
        return data.get("type") == "content_block_delta"
    deltas = [choice.get("delta", {}) for choice in data["choices"]]
    return any("role" not in delta or delta.get("content") for delta in deltas)


def _data(event: str) -> dict[str, Any]:
    data: dict[str, Any] = json.loads(event.partition("data: ")[2])
    return data
