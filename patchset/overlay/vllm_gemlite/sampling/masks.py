"""`logit_bias` and `allowed_token_ids` of any size."""

from __future__ import annotations

import copy
import weakref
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
        return self._add_large(req_idx, sampling_params, _pinned(row))

    def _add_large(self, req_idx: int, sampling_params: SamplingParams, row: torch.Tensor) -> bool:
        self._rows[req_idx] = row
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
        slots_by_row: dict[torch.Tensor, list[int]] = {}  # Tensors hash by identity.
        for slot in self._rows.keys() & ctx.idx_mapping_np.tolist():
            slots_by_row.setdefault(self._rows[slot], []).append(slot)
        if not slots_by_row:
            return
        table = logits.new_zeros(1 + len(slots_by_row), logits.shape[1])  # Row 0 is for the others.
        places = np.zeros(self._slots, np.int64)
        for place, (whole_row, slots) in enumerate(slots_by_row.items(), 1):
            places[slots] = place
            row = whole_row[: logits.shape[1]]
            table[place, : len(row)].copy_(row, non_blocking=True)
        # With drafts a request has several rows of logits, and only the device knows which.
        by_slot = _pinned(places).to(logits.device, non_blocking=True)
        logits += table[by_slot[ctx.expanded_idx_mapping]]


class SharedMasks(AnySizeMasks):
    """Also takes the masks that the frontend packed, with one row for all that share one."""

    def __init__(self, small: LogitsProcessor, req_states: LogitsProcRequestState) -> None:
        super().__init__(small, req_states)
        self._rows_by_key = weakref.WeakValueDictionary[bytes, torch.Tensor]()

    @override
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        mask = sampling_params._mask
        if mask is None or not mask.is_large:
            return super().add_request(req_idx, sampling_params)
        row = self._rows_by_key.get(mask.key)
        if row is None:
            row = self._rows_by_key[mask.key] = _pinned(mask.row())
        return self._add_large(req_idx, sampling_params, row)


def _pinned(array: np.ndarray) -> torch.Tensor:
    """Return the array as a tensor that can be copied to the device without waiting."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if is_pin_memory_available() else tensor
