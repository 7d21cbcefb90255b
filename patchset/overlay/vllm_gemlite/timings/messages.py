"""Decorators for Anthropic's and Cohere's routes, whose handlers convert a chat's replies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec

from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat

from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.per_token import timed_per_token
from vllm_gemlite.timings.replies import Reply, timings_in, with_timings
from vllm_gemlite.timings.sse import Events, at_top_level

_P = ParamSpec("_P")


def timed_message(convert: Callable[_P, Reply]) -> Callable[_P, Reply]:
    """Copy `timings` from a chat reply to the Anthropic message that `convert` makes of it."""
    return _copying_timings(convert, "generator")


def timed_message_per_token(method: Callable[_P, Events]) -> Callable[_P, Events]:
    """Add the values so far to an Anthropic message's events, if the request asks for them."""
    return timed_per_token(method, like=OpenAIServingChat.chat_completion_stream_generator)


def timed_cohere_reply(convert: Callable[_P, Reply]) -> Callable[_P, Reply]:
    """Copy `timings` from a chat reply to the Cohere reply that `convert` makes of it."""
    return _copying_timings(convert, "response")


def timed_cohere_end(convert: Callable[_P, str]) -> Callable[_P, str]:
    """Copy `timings` from a chat's usage chunk to the event that `convert` makes of it."""
    bind = binder(convert, "usage_chunk")

    @functools.wraps(convert)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> str:
        event, chunk = convert(*args, **kwargs), bind(*args, **kwargs).get("usage_chunk")
        return event if chunk is None else at_top_level(event, timings_in(chunk))

    return timed


def _copying_timings(convert: Callable[_P, Reply], chat: str) -> Callable[_P, Reply]:
    bind = binder(convert, chat)

    @functools.wraps(convert)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> Reply:
        return with_timings(convert(*args, **kwargs), timings_in(bind(*args, **kwargs)[chat]))

    return timed
