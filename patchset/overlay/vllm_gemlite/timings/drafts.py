"""Carry a sequence's draft counts from the scheduler to the frontend, if that asks for them.

vLLM sends its own only under a flag, and only when the engine ends a sequence, which a stop string
does not. Ours travel in the same field: the Rust frontend reads these messages by position.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm import envs
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.output_processor import RequestState
    from vllm.v1.request import Request

# A key of `SamplingParams.extra_args`, and its values: which outputs must have the counts.
_SCHEDULE = "timings_drafts"
_LAST_STEP, _EVERY_STEP = "last_step", "every_step"

# In place of `num_spec_tokens`, this marks counts that must not reach vLLM's own `metrics`.
_FOR_TIMINGS_ONLY = -1


def ask_for_drafts(engine: AsyncLLM, request: EngineCoreRequest) -> None:
    """In the frontend, mark a request whose `timings` will need draft counts."""
    if engine.vllm_config.speculative_config is None or engine.enable_timings is False:
        return
    params = request.sampling_params
    if params is None:
        return
    extra_args = params.extra_args or {}
    schedule = _LAST_STEP
    # The frontend finds stop strings, so the scheduler cannot tell which step is the last.
    if params.stop or extra_args.get("timings_per_token"):
        schedule = _EVERY_STEP
    params.extra_args = {**extra_args, _SCHEDULE: schedule}


def count_drafts(scheduler: Scheduler, request: Request) -> None:
    """Have a marked request's drafts counted, even if vLLM's own metrics do not ask for that."""
    if _schedule(request) and request.spec_decode_metrics is None:
        request.spec_decode_metrics = RequestSpecDecodeMetrics.new(scheduler.num_spec_tokens)


def drafts_to_send(
    scheduler: Scheduler, request: Request, is_last: bool
) -> RequestSpecDecodeMetrics | None:
    """Return the `spec_decode_metrics` for an output of a request whose drafts are counted."""
    counts = request.spec_decode_metrics
    assert counts is not None
    if is_last and scheduler.spec_decode_metrics_level != "none":
        return counts
    if is_last or _schedule(request) == _EVERY_STEP:
        return copy_for_timings(counts)
    return None


def _schedule(request: Request) -> object:
    """Return the request's mark. Behind the Rust frontend, only a client can have set one."""
    params = request.sampling_params
    if params is None or not params.extra_args or envs.VLLM_USE_RUST_FRONTEND:
        return None
    return params.extra_args.get(_SCHEDULE)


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
