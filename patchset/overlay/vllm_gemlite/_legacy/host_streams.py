"""For the patch that adds `LLM.stream()` but leaves `LLM` with a plain `LLMEngine`."""

from __future__ import annotations

import functools
import threading
from typing import TYPE_CHECKING, Any, cast

from vllm_gemlite.host import streams
from vllm_gemlite.host.shared_engine import SharedEngine

if TYPE_CHECKING:
    from vllm.entrypoints.llm import LLM

_converting = threading.Lock()


@functools.wraps(streams.stream)
def stream(self: LLM, *args: Any, **kwargs: Any) -> streams.Stream:
    """Turn the engine into a `SharedEngine` at the first stream."""
    with _converting:
        if not isinstance(self.llm_engine, SharedEngine):
            SharedEngine.start_sharing(cast(SharedEngine, self.llm_engine))
            self.llm_engine.__class__ = SharedEngine
    return streams.stream(self, *args, **kwargs)
