"""Decorators for the methods that make the whole replies of chat and completions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, ParamSpec

from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.observed import Observed, observe_each
from vllm_gemlite.timings.options import sends_timings
from vllm_gemlite.timings.replies import with_timings, with_timings_of
from vllm_gemlite.timings.timer import Timer

if TYPE_CHECKING:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponse
    from vllm.entrypoints.openai.completion.protocol import CompletionResponse

    _Chat = ChatCompletionResponse | ErrorResponse
    _ChatReply = Coroutine[Any, Any, _Chat]

_P = ParamSpec("_P")


def timed_chat(method: Callable[_P, _ChatReply]) -> Callable[_P, _ChatReply]:
    """Add `timings` to the reply of a coroutine that reads `result_generator` to its end."""
    bind = binder(method, "self", "result_generator")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Chat:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return await method(*args, **kwargs)
        timer = Timer()
        call["result_generator"] = Observed(call["result_generator"], timer, every_output=True)
        return _chat_with_timings(await method(**call), timer)  # type: ignore[call-arg]

    return timed


def timed_batch_chat(method: Callable[_P, _ChatReply]) -> Callable[_P, _ChatReply]:
    """Add `timings` to the reply of a coroutine that reads each of `generators` to its end."""
    bind = binder(method, "self", "generators")

    @functools.wraps(method)
    async def timed(*args: _P.args, **kwargs: _P.kwargs) -> _Chat:
        call = bind(*args, **kwargs)
        if not sends_timings(call["self"]):
            return await method(*args, **kwargs)
        timer = Timer(len(call["generators"]))
        call["generators"] = observe_each(call["generators"], timer)
        return _chat_with_timings(await method(**call), timer)  # type: ignore[call-arg]

    return timed


def timed_completion(method: Callable[_P, CompletionResponse]) -> Callable[_P, CompletionResponse]:
    """Add `timings` to the reply that a method makes of `final_res_batch`."""
    bind = binder(method, "self", "final_res_batch")

    @functools.wraps(method)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> CompletionResponse:
        call = bind(*args, **kwargs)
        reply = method(*args, **kwargs)
        if not sends_timings(call["self"]):
            return reply
        return with_timings_of(reply, call["final_res_batch"], reply.usage)

    return timed


def _chat_with_timings(reply: _Chat, timer: Timer) -> _Chat:
    if isinstance(reply, ErrorResponse):
        return reply
    return with_timings(reply, timer.final(reply.usage))
