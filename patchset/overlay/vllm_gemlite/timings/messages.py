"""Decorators for `/v1/messages`, whose handler converts the chat handler's replies."""

import functools
from collections.abc import AsyncGenerator, Callable
from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat

from vllm_gemlite.timings.hooks import timed_stream
from vllm_gemlite.timings.timer import Timings

_Stream = Callable[..., AsyncGenerator[str, None]]
_Converter = Callable[[Any, Any], AnthropicMessagesResponse]


class _TimedMessage(AnthropicMessagesResponse):
    timings: Timings


def timed_message(convert: _Converter) -> _Converter:
    @functools.wraps(convert)
    def timed(self: Any, generator: Any) -> AnthropicMessagesResponse:
        message = convert(self, generator)
        if isinstance(timings := getattr(generator, "timings", None), dict):
            return _TimedMessage.model_construct(**dict(message), timings=timings)
        return message

    return timed


def timed_message_stream(method: _Stream) -> _Stream:
    return timed_stream(method, like=OpenAIServingChat.chat_completion_stream_generator)
