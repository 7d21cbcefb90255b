"""`timings` in the chunks of a chat or a completion.

The handlers call this from their own loops, and only as a sequence ends. A wrapper around the
stream would be resumed for every token, which costs about 2% of the frontend's time.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_gemlite.timings.options import sends_timings
from vllm_gemlite.timings.replies import timings_in, with_timings
from vllm_gemlite.timings.timer import Counts, Timer, Timings

if TYPE_CHECKING:
    from pydantic import BaseModel
    from vllm.entrypoints.openai.chat_completion.protocol import (
        ChatCompletionRequest,
        ChatCompletionStreamResponse,
    )
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.outputs import RequestOutput

    from vllm_gemlite.timings.options import Handler


class ChunkTimer:
    """Times one stream, and adds `timings` to its last chunk."""

    def __init__(
        self,
        handler: Handler,
        request: ChatCompletionRequest | CompletionRequest,
        include_usage: bool,
        prompts: int = 1,
    ) -> None:
        self._enabled = sends_timings(handler)
        self._in_finish_chunk = not include_usage or request.timings_per_token is True
        self._unfinished = prompts * (request.n or 1)
        self._timer = Timer(prompts)
        self._observed: RequestOutput | None = None
        self._generated = 0

    def add_to_finish_chunk(
        self,
        chunk: BaseModel,
        output: RequestOutput,
        generated: int,
        prompt: int = 0,
    ) -> None:
        """Record the end of a sequence, and add `timings` to its chunk if they belong there.

        `generated` is its length by the handler's count, which omits drafts past a stop string.
        """
        if not self._enabled:
            return
        if output is not self._observed:  # One output can hold all of a prompt's sequences.
            self._observed = output
            self._timer.observe(output, prompt)
        self._generated += generated
        self._unfinished -= 1
        if self._unfinished == 0 and self._in_finish_chunk:
            with_timings(chunk, self._timings())

    def add_to_usage_chunk(self, chunk: BaseModel) -> None:
        """Add `timings` to the chunk that follows all the others."""
        if self._unfinished == 0:
            with_timings(chunk, self._timings())

    def add_to_chat_usage_chunk(self, chunk: ChatCompletionStreamResponse) -> None:
        """Also put a copy into `usage`, which is what `openai`'s stream helper keeps."""
        self.add_to_usage_chunk(chunk)
        if chunk.usage is not None:
            with_timings(chunk.usage, timings_in(chunk))

    def _timings(self) -> Timings | None:
        return self._timer.timings(Counts(self._timer.prompt_tokens(), self._generated))
