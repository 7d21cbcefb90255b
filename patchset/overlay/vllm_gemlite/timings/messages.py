"""Decorators for Anthropic's and Cohere's routes, whose handlers convert a chat's replies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec

from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat

from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.completions import timed_chat_stream
from vllm_gemlite.timings.replies import Reply, timings_in, with_timings
from vllm_gemlite.timings.sse import Events

_P = ParamSpec("_P")
_CHAT_STREAM = OpenAIServingChat.chat_completion_stream_generator


def timed_message(convert: Callable[_P, Reply]) -> Callable[_P, Reply]:
    """Copy `timings` from a chat reply to the Anthropic message that `convert` makes of it."""
    return _copying_timings(convert, "generator")


def timed_message_stream(method: Callable[_P, Events]) -> Callable[_P, Events]:
    """Add `timings` to an Anthropic message's server-sent events."""
    # The end of the line tells this from text that a model wrote, in which JSON escapes it.
    return timed_chat_stream(method, _CHAT_STREAM, usage_event="event: message_delta\n")


def timed_cohere_reply(convert: Callable[_P, Reply]) -> Callable[_P, Reply]:
    """Copy `timings` from a chat reply to the Cohere reply that `convert` makes of it."""
    return _copying_timings(convert, "response")


def timed_cohere_stream(method: Callable[_P, Events]) -> Callable[_P, Events]:
    """Add `timings` to a Cohere chat's server-sent events."""
    return timed_chat_stream(method, _CHAT_STREAM, usage_event=None)


def _copying_timings(convert: Callable[_P, Reply], chat: str) -> Callable[_P, Reply]:
    bind = binder(convert, chat)

    @functools.wraps(convert)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> Reply:
        return with_timings(convert(*args, **kwargs), timings_in(bind(*args, **kwargs)[chat]))

    return timed
