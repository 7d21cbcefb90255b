"""Keep a row of logits with no token left from reaching the sampling kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from typing_extensions import override
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext, LogitsProcessor

from vllm_gemlite.sampling.dead_ends import FALLBACK_TOKEN, constraints_of

if TYPE_CHECKING:
    from vllm import SamplingParams


class FallbackToken(LogitsProcessor):
    """Opens one token in such a row, for the scheduler to notice and drop.

    The row's softmax would be NaN, and what a kernel draws from that need not be a token at all.
    With async scheduling, it is the model's next input before the scheduler has seen it.
    """

    def __init__(self) -> None:
        self._slots: set[int] = set()

    @override
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        # What one constraint leaves, alone or with min_tokens, was checked at admission.
        may_run_out = len(constraints_of(sampling_params)) > 1
        self._slots.discard(req_idx)
        if may_run_out:
            self._slots.add(req_idx)
        return may_run_out

    @override
    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        if self._slots and not self._slots.isdisjoint(ctx.idx_mapping_np.tolist()):
            logits[:, FALLBACK_TOKEN].masked_fill_(logits.amax(dim=1).isneginf(), 0.0)
        return logits
