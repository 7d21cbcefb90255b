"""For the patch that has one decorator for the streams of both chat and completions."""

import inspect
from collections.abc import AsyncGenerator, Callable

from vllm_gemlite._legacy.timings_defaults import declare_attributes
from vllm_gemlite.timings import completions

_Method = Callable[..., AsyncGenerator[str, None]]

declare_attributes()

timed_reply = completions.timed_chat
timed_batch = completions.timed_completion


def timed_stream(method: _Method, like: Callable[..., object] | None = None) -> _Method:
    """Add `timings` to the server-sent events of either endpoint."""
    if "num_prompts" in inspect.signature(method).parameters:
        return completions.timed_completion_stream(method)
    return completions.timed_chat_stream(method, like)
