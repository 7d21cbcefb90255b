"""Forget a request that could not be sent: vLLM registers it first, and would wait for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vllm_gemlite.sampling.errors import InvalidRequestError

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine


@contextlib.contextmanager
def forgetting_if_refused(
    frontend: AsyncLLM | LLMEngine, request: EngineCoreRequest, request_id: str
) -> Iterator[None]:
    """Wrap the sending of a sequence. `request_id` is that of its parent, if it has one."""
    try:
        yield
    except InvalidRequestError:
        # The engine may have a resumable request's earlier input, so vLLM aborts it at both ends.
        if not request.resumable:
            frontend.output_processor.abort_requests([request_id], internal=True)
        # Rendering has recorded these items as sent.
        hashes = [item.mm_hash or item.identifier for item in request.mm_features or ()]
        frontend.renderer.queue_mm_cache_invalidations(hashes)
        raise
