"""The decorator for the streams of `/inference/v1/generate`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec

from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.observed import Observed
from vllm_gemlite.timings.sse import Events, with_final_timings
from vllm_gemlite.timings.timer import Timer

if TYPE_CHECKING:
    from vllm.entrypoints.generate.base.protocol import RequestResponseMetadata
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest

_P = ParamSpec("_P")


def timed_token_stream(method: Callable[_P, Events]) -> Callable[_P, Events]:
    """Add `timings` to the server-sent events."""
    bind = binder(method, "self", "request", "result_generator", "request_metadata")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> Events:
        call = bind(*args, **kwargs)
        if not call["self"].enable_timings:
            return method(*args, **kwargs)
        request: GenerateRequest = call["request"]
        metadata: RequestResponseMetadata = call["request_metadata"]
        timer, every_output = Timer(), request.sampling_params.n > 1
        call["result_generator"] = Observed(call["result_generator"], timer, every_output)
        events = method(**call)  # type: ignore[call-arg]
        return with_final_timings(events, timer, lambda: timer.final(metadata.final_usage_info))

    return timed
