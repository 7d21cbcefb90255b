"""Decorators for `/v1/messages`, whose handler converts the chat handler's replies."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, ParamSpec

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat

from vllm_gemlite.timings.binding import binder
from vllm_gemlite.timings.completions import timed_chat_stream
from vllm_gemlite.timings.timer import Timings

if TYPE_CHECKING:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponse

_P = ParamSpec("_P")
_Events = AsyncGenerator[str, None]


class _TimedMessage(AnthropicMessagesResponse):
    timings: Timings


def timed_message(
    convert: Callable[_P, AnthropicMessagesResponse],
) -> Callable[_P, AnthropicMessagesResponse]:
    """Copy `timings` from a chat reply to the message that `convert` makes of it."""
    bind = binder(convert, "generator")

    @functools.wraps(convert)
    def timed(*args: _P.args, **kwargs: _P.kwargs) -> AnthropicMessagesResponse:
        chat: ChatCompletionResponse = bind(*args, **kwargs)["generator"]
        message = convert(*args, **kwargs)
        if chat.model_extra is None or "timings" not in chat.model_extra:
            return message
        return _TimedMessage.model_construct(**dict(message), timings=chat.model_extra["timings"])

    return timed


def timed_message_stream(method: Callable[_P, _Events]) -> Callable[_P, _Events]:
    """Add `timings` to a message's server-sent events."""
    return timed_chat_stream(method, like=OpenAIServingChat.chat_completion_stream_generator)
