"""Put `timings` into server-sent events that are already text."""

import json
from typing import Any

from vllm_gemlite.timings.timer import Timings

_END = "}\n\n"


def stamped(event: str, timings: Timings) -> str:
    field = json.dumps(timings, separators=(",", ":"))
    return f'{event.removesuffix(_END)},"timings":{field}{_END}'


def last_carrier(events: list[str]) -> int | None:
    """The position of the last JSON event, unless that reports an error."""
    for position in reversed(range(len(events))):
        if events[position].endswith(_END):
            is_error = '"error"' in events[position] and "error" in _data(events[position])
            return None if is_error else position
    return None


def has_tokens(event: str) -> bool:
    """Not so a chat's opening role, Anthropic's block boundaries, usage or an error."""
    if not event.endswith(_END):
        return False
    data = _data(event)
    if "choices" not in data:
        return bool(data.get("type") == "content_block_delta")
    deltas = [choice.get("delta", {}) for choice in data["choices"]]
    return any("role" not in delta or delta.get("content") for delta in deltas)


def _data(event: str) -> Any:
    return json.loads(event.partition("data: ")[2])
