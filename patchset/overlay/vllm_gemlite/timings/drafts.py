"""Carry each sequence's draft counts from the scheduler to the frontend, at every step.

vLLM sends its own only on request, and only when the engine ends a sequence, which a stop string
does not. Ours travel in the same field: the Rust frontend reads these messages by position.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

_FOR_TIMINGS_ALONE = -1  # In place of `num_spec_tokens`.


def send_drafts(scheduler: Any, config: VllmConfig) -> None:
    """Without speculative decoding, the scheduler is left as it is."""
    has_statistics = getattr(scheduler, "collect_stats", False)
    if config.speculative_config is None or not has_statistics or envs.VLLM_USE_RUST_FRONTEND:
        return
    is_asked_for = scheduler.spec_decode_metrics_level != "none"
    if not is_asked_for:
        scheduler.spec_decode_metrics_level = "summary"
    update = scheduler.update_from_output

    @functools.wraps(update)
    def update_with_drafts(*args: Any, **kwargs: Any) -> dict[int, EngineCoreOutputs]:
        by_client: dict[int, EngineCoreOutputs] = update(*args, **kwargs)
        for output in (output for batch in by_client.values() for output in batch.outputs):
            counts = output.spec_decode_metrics
            if counts is not None and is_asked_for:
                continue
            if counts is None and (request := scheduler.requests.get(output.request_id)):
                counts = request.spec_decode_metrics
            if counts is not None:
                # A copy: another thread sends it, while the next step counts on.
                output.spec_decode_metrics = RequestSpecDecodeMetrics(
                    _FOR_TIMINGS_ALONE, list(counts.histogram), counts.num_draft_tokens
                )
        return by_client

    scheduler.update_from_output = update_with_drafts


def receive_drafts(state: Any, output: EngineCoreOutput) -> None:
    """Call this after `state` has taken the output's `spec_decode_metrics`."""
    counts = output.spec_decode_metrics
    if counts is not None and state.stats is not None:
        accepted = sum(length * steps for length, steps in enumerate(counts.histogram))
        state.stats.drafts = counts.num_draft_tokens, accepted
    if counts is not None and counts.num_spec_tokens == _FOR_TIMINGS_ALONE:
        state.spec_decode_metrics = None
