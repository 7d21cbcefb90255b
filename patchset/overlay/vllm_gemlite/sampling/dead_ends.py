"""Refuse or end a request whose constraints leave it no token.

A sampler cannot report that it found none without making the host wait for the device. But then
whatever it picks breaks a constraint, and the scheduler sees every token before a client does.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from vllm.outputs import RequestError, RequestOutput

from vllm_gemlite.sampling.errors import InvalidRequestError

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.v1.request import Request

FALLBACK_TOKEN = 0
"""What the samplers are made to pick when no token is left."""

_NO_TOKEN = "No token satisfies "


def constraints_of(params: SamplingParams) -> list[str]:
    """Return the names of the parameters that rule tokens out at any position."""
    mask = params._mask
    present = {
        "allowed_token_ids": mask is not None and mask.allowed,
        "logit_bias": mask is not None and mask.bias_bans,
        "bad_words": params.bad_words_token_ids,
        "structured_outputs": params.structured_outputs is not None,
    }
    return [name for name, is_present in present.items() if is_present]


def check_first_token(params: SamplingParams) -> None:
    """Refuse a request that cannot start. A grammar is left to the engine, which compiles it."""
    mask = params._mask
    if mask is None or not mask.bans or params.trace_decode_token_ids:
        return
    banned = {word[0] for word in params.bad_words_token_ids or () if len(word) == 1}
    if _holds_back_stop(params, 0):
        banned |= params.all_stop_token_ids
    if mask.permitted_count == sum(map(mask.permits, banned)):
        raise InvalidRequestError(_message(params, 0), parameter=constraints_of(params)[0])


def drop_forbidden(request: Request, tokens: list[int]) -> RequestError | None:
    """Cut newly sampled tokens at the first forbidden one, and return the error to end with."""
    params = request.sampling_params
    if params is None or not _has_bans(params) or params.trace_decode_token_ids:
        return None
    done = request.num_output_tokens
    context = max(map(len, params.bad_words_token_ids or ()), default=0)
    recent = list(request.output_token_ids[max(done - context, 0) :])
    for index, token in enumerate(tokens):
        recent.append(token)
        # vLLM forces the end of reasoning past every constraint, and means to.
        may_be_forced = params.thinking_token_budget is not None and token != FALLBACK_TOKEN
        if not may_be_forced and _is_forbidden(params, recent, done + index):
            del tokens[index:]
            return RequestError("validation_error", _message(params, done + index))
    return None


def grammar_conflict(request: Request, rejected: Sequence[int]) -> RequestError | None:
    """Return the error for tokens that a grammar rejected, if other constraints explain that."""
    params = request.sampling_params
    if params is None or not _has_bans(params) or FALLBACK_TOKEN not in rejected:
        return None
    position = request.num_output_tokens - len(rejected) + rejected.index(FALLBACK_TOKEN)
    return RequestError("validation_error", _message(params, position))


def reason_for(error: RequestError | None) -> str | None:
    """Return the `stop_reason` for one of these errors. `LLMEngine` passes on nothing else."""
    if error is None or not error.message.startswith(_NO_TOKEN):
        return None
    return error.message


def raise_if_no_token_left(output: RequestOutput) -> None:
    """Raise if one of the sequences ended that way."""
    for sequence in output.outputs:
        reason = sequence.stop_reason
        if sequence.finish_reason == "error" and str(reason).startswith(_NO_TOKEN):
            raise InvalidRequestError(str(reason))


def raise_if_none_could_start(outputs: Iterable[object]) -> None:
    """Raise for a finished request that had no first token, as if it had been refused."""
    for output in outputs:
        if isinstance(output, RequestOutput) and not any(each.token_ids for each in output.outputs):
            raise_if_no_token_left(output)


def _has_bans(params: SamplingParams) -> bool:
    return bool(params.bad_words_token_ids) or (params._mask is not None and params._mask.bans)


def _holds_back_stop(params: SamplingParams, position: int) -> bool:
    # Under a grammar, vLLM lets a stop token through early if there is no other.
    return position < params.min_tokens and params.structured_outputs is None


def _is_forbidden(params: SamplingParams, recent: list[int], position: int) -> bool:
    token = recent[-1]
    if params._mask is not None and not params._mask.permits(token):
        return True
    if _holds_back_stop(params, position) and token in params.all_stop_token_ids:
        return True
    words = params.bad_words_token_ids or ()
    return any(word[-1] == token and recent[-len(word) :] == word for word in words)


def _message(params: SamplingParams, position: int) -> str:
    names = constraints_of(params)
    if position < params.min_tokens:
        names.append("min_tokens")
    return f"{_NO_TOKEN}{' and '.join(names)} at position {position + 1} of the output."
