"""Put `timings` into server-sent events that are already text."""

import json
from typing import Any

from vllm_gemlite.timings.timer import Timings

_END = "}\n\n"


def with_timings(event: str, timings: Timings) -> str:
    """Return the event with `timings` as the last field of its JSON object."""
    field = json.dumps(timings, separators=(",", ":"))
    return f'{event.removesuffix(_END)},"timings":{field}{_END}'


def last_json_event(events: list[str]) -> int | None:
    """Return the position of the last event with JSON, or None if that reports an error."""
    for position in reversed(range(len(events))):
        if events[position].endswith(_END):
            is_error = '"error"' in events[position] and "error" in _data(events[position])
            return None if is_error else position
    return None


def has_tokens(event: str) -> bool:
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
