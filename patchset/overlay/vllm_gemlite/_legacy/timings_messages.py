"""For the patch that decorates a message's stream, and adds no lines to its converter."""

from collections.abc import Callable

from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat

from vllm_gemlite._legacy.timings_hooks import timed_stream
from vllm_gemlite.timings.sse import Events


def timed_message_stream(method: Callable[..., Events]) -> Callable[..., Events]:
    """Add `timings` to a message's server-sent events."""
    return timed_stream(method, like=OpenAIServingChat.chat_completion_stream_generator)
