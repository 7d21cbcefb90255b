"""Refuse, as a bad request, what a worker would raise on: an error there ends the engine."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from vllm_gemlite.sampling.errors import InvalidRequestError
from vllm_gemlite.sampling.packing import check_biases

if TYPE_CHECKING:
    from vllm import SamplingParams

_INT64 = range(-(2**63), 2**63)
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_LONGER_THAN_ANY_CONTEXT = 2**30


def admit(params: SamplingParams, priority: int) -> None:
    """Raise `InvalidRequestError` for what a worker cannot take, and lower lengths in place.

    `params` is the engine's own copy, with the model's stop tokens already in it.
    """
    _check_integers(params, priority)
    _check_floats(params)
    _check_stop_tokens(params)
    if params.bad_words and params.bad_words_token_ids is None:
        raise InvalidRequestError(
            "bad_words needs a tokenizer, and this engine has none.", parameter="bad_words"
        )

    # The worker keeps lengths in 32 bits. The context ends first, so this changes no reply.
    params.min_tokens = min(params.min_tokens, _LONGER_THAN_ANY_CONTEXT)
    if params.max_tokens is not None:
        params.max_tokens = min(params.max_tokens, _LONGER_THAN_ANY_CONTEXT)


def _check_integers(params: SamplingParams, priority: int) -> None:
    _check_int64("priority", priority)
    if params.seed is not None:
        # Each of `n` sequences takes the next seed.
        _check_int64("seed", params.seed, params.seed + params.n - 1)
    _check_int64("top_k", params.top_k)
    _check_int64("stream_interval", params.stream_interval)
    _check_int64("thinking_token_budget", params.thinking_token_budget)
    repetition = params.repetition_detection
    if repetition is not None:
        _check_int64("repetition_detection", repetition.max_pattern_size, repetition.min_count)


def _check_int64(name: str, *values: int | None) -> None:
    for value in values:
        if value is not None and int(value) not in _INT64:
            raise InvalidRequestError(f"{name} must fit in 64 bits.", parameter=name)


def _check_floats(params: SamplingParams) -> None:
    if not _SMALLEST <= params.repetition_penalty <= _LARGEST:
        raise InvalidRequestError(
            "repetition_penalty must fit in a 32-bit float.", parameter="repetition_penalty"
        )
    if params.logit_bias:
        check_biases(np.fromiter(params.logit_bias.values(), np.float64))


def _check_stop_tokens(params: SamplingParams) -> None:
    if params.min_tokens <= 0:
        return
    # Not at the top: this brings Triton and the worker's modules into the frontend.
    from vllm.v1.worker.gpu.sample.logit_bias import MAX_NUM_STOP_TOKEN_IDS

    count = len(params.all_stop_token_ids)
    if count > MAX_NUM_STOP_TOKEN_IDS:
        raise InvalidRequestError(
            f"With min_tokens there can be at most {MAX_NUM_STOP_TOKEN_IDS} stop_token_ids, "
            f"the model's own included, not {count}.",
            parameter="stop_token_ids",
        )
