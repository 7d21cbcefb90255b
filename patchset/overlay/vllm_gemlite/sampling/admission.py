"""Refuse, as a bad request, what a worker would raise on: an error there ends the engine."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from vllm.exceptions import VLLMValidationError

if TYPE_CHECKING:
    from vllm import SamplingParams

_INT64 = range(-(2**63), 2**63)
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_LONGER_THAN_ANY_CONTEXT = 2**30


def admit(params: SamplingParams, priority: int) -> None:
    """For the engine's own copy of the parameters, once the model's stop tokens are in it."""
    repetition = params.repetition_detection
    integers = {
        "priority": [priority],
        # Each of `n` sequences takes the next seed.
        "seed": [] if params.seed is None else [params.seed, params.seed + params.n - 1],
        "top_k": [params.top_k],
        "stream_interval": [params.stream_interval or 0],
        "thinking_token_budget": [params.thinking_token_budget or 0],
        "repetition_detection": (
            [repetition.max_pattern_size, repetition.min_count] if repetition else []
        ),
    }
    for name, values in integers.items():
        if any(int(value) not in _INT64 for value in values):
            raise VLLMValidationError(f"{name} must fit in 64 bits.", parameter=name)

    if not _SMALLEST <= params.repetition_penalty <= _LARGEST:
        raise VLLMValidationError(
            "repetition_penalty must fit in a 32-bit float.", parameter="repetition_penalty"
        )
    if any(math.isnan(bias) or bias > _LARGEST for bias in (params.logit_bias or {}).values()):
        raise VLLMValidationError("logit_bias must not be NaN or infinite.", parameter="logit_bias")

    if params.min_tokens > 0:
        from vllm.v1.worker.gpu.sample.logit_bias import MAX_NUM_STOP_TOKEN_IDS

        if (count := len(params.all_stop_token_ids)) > MAX_NUM_STOP_TOKEN_IDS:
            raise VLLMValidationError(
                f"With min_tokens there can be at most {MAX_NUM_STOP_TOKEN_IDS} stop_token_ids, "
                f"the model's own included, not {count}.",
                parameter="stop_token_ids",
            )

    # The worker keeps lengths in 32 bits. The context ends first, so this changes no reply.
    params.min_tokens = min(params.min_tokens, _LONGER_THAN_ANY_CONTEXT)
    if params.max_tokens is not None:
        params.max_tokens = min(params.max_tokens, _LONGER_THAN_ANY_CONTEXT)
