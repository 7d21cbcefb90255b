"""For the patch that hands over the scheduler, where today's adds two lines to its methods."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from vllm.v1.core.sched.scheduler import Scheduler

from vllm_gemlite.timings.drafts import copy_for_timings, timings_need_drafts

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.interface import SchedulerInterface
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs


def send_drafts(scheduler: SchedulerInterface, config: VllmConfig) -> None:
    """Make the scheduler count drafts, and put the counts in each of its outputs."""
    if not isinstance(scheduler, Scheduler) or not timings_need_drafts(scheduler):
        return
    is_asked_for = scheduler.spec_decode_metrics_level != "none"
    if not is_asked_for:
        scheduler.spec_decode_metrics_level = "summary"
    update, requests = scheduler.update_from_output, scheduler.requests

    def add_drafts(output: EngineCoreOutput) -> None:
        counts = output.spec_decode_metrics
        if counts is not None and is_asked_for:
            return
        if counts is None and output.request_id in requests:
            counts = requests[output.request_id].spec_decode_metrics
        if counts is not None:
            output.spec_decode_metrics = copy_for_timings(counts)

    @functools.wraps(update)
    def update_with_drafts(*args: Any, **kwargs: Any) -> dict[int, EngineCoreOutputs]:
        by_client = update(*args, **kwargs)
        for batch in by_client.values():
            for output in batch.outputs:
                add_drafts(output)
        return by_client

    scheduler.update_from_output = update_with_drafts  # type: ignore[method-assign]
