"""Refuse the constraints that the server's beam search would ignore."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_gemlite.sampling.errors import InvalidRequestError

if TYPE_CHECKING:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest


def check_beam_search(request: ChatCompletionRequest | CompletionRequest) -> None:
    """Raise if the request has a constraint other than `allowed_token_ids`."""
    response_format = request.response_format
    present = {
        "logit_bias": request.logit_bias,
        "bad_words": request.bad_words,
        "min_tokens": request.min_tokens,
        "structured_outputs": request.structured_outputs,
        "response_format": response_format is not None and response_format.type != "text",
    }
    names = [name for name, is_present in present.items() if is_present]
    if names:
        raise InvalidRequestError(
            f"use_beam_search does not support {' or '.join(names)}.", parameter=names[0]
        )
