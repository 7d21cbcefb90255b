"""For the patch that decorates the streams of chat and completions; today's adds lines to them."""

import functools
from collections.abc import Callable
from typing import Any

from vllm_gemlite._legacy.timings_defaults import declare_attributes
from vllm_gemlite.timings import completions
from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.observed import Observed
from vllm_gemlite.timings.options import sends_timings
from vllm_gemlite.timings.per_token import timed_per_token
from vllm_gemlite.timings.sse import Events, with_final_timings
from vllm_gemlite.timings.timer import Timer

_Method = Callable[..., Events]

declare_attributes()

timed_reply = completions.timed_chat
timed_batch = completions.timed_completion


def timed_stream(method: _Method, like: Callable[..., object] | None = None) -> _Method:
    """Add `timings` to the server-sent events of either endpoint.

    For a method that takes `*args`, `like` is the one that gives their names.
    """
    bind = binder(like or method, "self", "request", "result_generator", "request_metadata")

    @functools.wraps(method)
    def timed(*args: Any, **kwargs: Any) -> Events:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return method(*args, **kwargs)
        timer, metadata = Timer(call.get("num_prompts", 1)), call["request_metadata"]
        call["result_generator"] = Observed(call["result_generator"], timer, every_output=True)
        events = method(**call)
        return with_final_timings(events, timer, lambda: timer.final(metadata.final_usage_info))

    return timed_per_token(timed, like)
