"""The decorator behind `timings_per_token`, for streams that are server-sent events."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec

from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.observed import Observed
from vllm_gemlite.timings.options import sends_timings
from vllm_gemlite.timings.sse import Events, with_running_timings
from vllm_gemlite.timings.timer import Timer

if TYPE_CHECKING:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

_P = ParamSpec("_P")


def timed_per_token(
    method: Callable[_P, Events], like: Callable[..., object] | None = None
) -> Callable[_P, Events]:
    """Add the values so far to each event that brings tokens, if the request asks for them.

    For a method that takes `*args`, `like` is the one that gives their names.
    """
    bind = binder(like or method, "self", "request", "result_generator")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> Events:
        call = bind(*args, **kwargs)
        request: ChatCompletionRequest | CompletionRequest = call["request"]
        if request.timings_per_token is not True or not sends_timings(call["self"]):
            return method(*args, **kwargs)
        timer = Timer()
        call["result_generator"] = Observed(call["result_generator"], timer, every_output=True)
        return with_running_timings(method(**call), timer)  # type: ignore[call-arg]

    return timed
