"""`logit_bias` and `allowed_token_ids` of any size."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import numpy as np
import torch
from typing_extensions import override
from vllm.utils.platform_utils import is_pin_memory_available
from vllm.v1.worker.gpu.sample import logit_bias
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

if TYPE_CHECKING:
    from vllm import SamplingParams


class AnySizeMasks(LogitsProcessor):
    """Wraps vLLM's logit bias processor, and applies the masks that are too large for it.

    Such a mask becomes one dense row, to add to the logits. The rows stay in host memory and are
    sent when used, since the KV cache has taken the GPU's.
    """

    def __init__(self, small: LogitsProcessor, req_states: LogitsProcRequestState) -> None:
        self._small = small
        self._slots = req_states.max_num_reqs
        self._vocab_size = req_states.vocab_size
        self._rows: dict[int, torch.Tensor] = {}

    @override
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._rows.pop(req_idx, None)
        allowed = sampling_params.allowed_token_ids or []
        bias = sampling_params.logit_bias or {}
        if (
            len(allowed) <= logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS
            and len(bias) <= logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS
        ):
            return self._small.add_request(req_idx, sampling_params)

        row = np.full(self._vocab_size, -np.inf if allowed else 0.0, np.float32)
        row[allowed] = 0.0
        row[list(bias)] += np.fromiter(bias.values(), np.float32, len(bias))
        self._rows[req_idx] = _pinned(row)
        rest = copy.copy(sampling_params)
        rest.allowed_token_ids = rest.logit_bias = None
        self._small.add_request(req_idx, rest)
        return True

    @override
    def apply_staged_writes(self) -> None:
        self._small.apply_staged_writes()

    @override
    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        if self._rows:
            self._add_rows(logits, ctx)
        return self._small.apply(logits, ctx)

    def _add_rows(self, logits: torch.Tensor, ctx: LogitsContext) -> None:
        slots = self._rows.keys() & ctx.idx_mapping_np.tolist()
        if not slots:
            return
        table = logits.new_zeros(1 + len(slots), logits.shape[1])  # Row 0 is for the others.
        places = np.zeros(self._slots, np.int64)
        for place, slot in enumerate(slots, 1):
            places[slot] = place
            row = self._rows[slot][: logits.shape[1]]
            table[place, : len(row)].copy_(row, non_blocking=True)
        # With drafts a request has several rows of logits, and only the device knows which.
        by_slot = _pinned(places).to(logits.device, non_blocking=True)
        logits += table[by_slot[ctx.expanded_idx_mapping]]


def _pinned(array: np.ndarray) -> torch.Tensor:
    """Return the array as a tensor that can be copied to the device without waiting."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if is_pin_memory_available() else tensor
