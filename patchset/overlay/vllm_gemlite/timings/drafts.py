"""Carry each sequence's draft counts from the scheduler to the frontend, at every step.

vLLM sends its own only on request, and only when the engine ends a sequence, which a stop string
does not. Ours travel in the same field: the Rust frontend reads these messages by position.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm import envs
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.engine.output_processor import RequestState
    from vllm.v1.request import Request

# In place of `num_spec_tokens`, this marks counts that must not reach vLLM's own `metrics`.
_FOR_TIMINGS_ONLY = -1


def timings_need_drafts(scheduler: Scheduler) -> bool:
    """Return whether this engine drafts tokens for a frontend that sends `timings`."""
    if scheduler.vllm_config.speculative_config is None:
        return False
    return not envs.VLLM_USE_RUST_FRONTEND


def count_drafts(scheduler: Scheduler, request: Request) -> None:
    """Have a new request's drafts counted, even if vLLM's own metrics do not ask for that."""
    if timings_need_drafts(scheduler) and request.spec_decode_metrics is None:
        request.spec_decode_metrics = RequestSpecDecodeMetrics.new(scheduler.num_spec_tokens)


def drafts_to_send(
    scheduler: Scheduler, request: Request, is_last: bool
) -> RequestSpecDecodeMetrics | None:
    """Return the `spec_decode_metrics` for one of the request's outputs."""
    counts = request.spec_decode_metrics
    if counts is None:
        return None
    if is_last and scheduler.spec_decode_metrics_level != "none":
        return counts
    if timings_need_drafts(scheduler):
        return copy_for_timings(counts)
    return None


def copy_for_timings(counts: RequestSpecDecodeMetrics) -> RequestSpecDecodeMetrics:
    """Return a marked copy, which another thread can send while the next step counts on."""
    return RequestSpecDecodeMetrics(
        num_spec_tokens=_FOR_TIMINGS_ONLY,
        histogram=list(counts.histogram),
        num_draft_tokens=counts.num_draft_tokens,
    )


def receive_drafts(state: RequestState, output: EngineCoreOutput) -> None:
    """Record the output's counts in `state.stats`, once `state` has its `spec_decode_metrics`."""
    counts = output.spec_decode_metrics
    if counts is None:
        return
    if state.stats is not None:
        accepted = sum(length * steps for length, steps in enumerate(counts.histogram))
        state.stats.drafts = counts.num_draft_tokens, accepted
    if counts.num_spec_tokens == _FOR_TIMINGS_ONLY:
        state.spec_decode_metrics = None
