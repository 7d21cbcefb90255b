"""For the patch that neither declares `ConversationContext.timer` nor sees to the last event."""

import functools
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.openai.responses.context import ConversationContext
from vllm.entrypoints.openai.responses.protocol import StreamingResponsesResponse

from vllm_gemlite._legacy.timings_defaults import declare_attributes
from vllm_gemlite.timings import responses

_Events = AsyncGenerator[StreamingResponsesResponse, None]

declare_attributes()
ConversationContext.timer = None

timed_response = responses.timed_reply


def timed_response_stream(method: Callable[..., _Events]) -> Callable[..., _Events]:
    """Add `timings` to a response's events."""
    timed_stream = responses.timed_stream(method)

    @functools.wraps(method)
    async def timed(*args: Any, **kwargs: Any) -> _Events:
        async with aclosing(timed_stream(*args, **kwargs)) as events:
            async for event in events:
                responses.add_to_last_event(event)
                yield event

    return timed
