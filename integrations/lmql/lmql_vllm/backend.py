"""LMQL's backend interface, which speaks in padded arrays, on vLLM, which speaks in requests."""

from typing import Any

import numpy as np
from lmql.models.lmtp.backends.lmtp_model import LMTPModel, LMTPModelResult

from lmql_vllm.engines import BackendError, Engine, Step

# Stated, or the model's generation_config.json would choose.
_NEUTRAL = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class Backend(LMTPModel):  # type: ignore[misc]
    """Answers LMQL's batches with an `Engine`."""

    max_batch_size = 32

    def __init__(self, engine: Engine, end: int) -> None:
        self._engine, self._end = engine, end

    @property
    def eos_token_id(self) -> int:
        return self._end

    def model_info(self) -> dict[str, str]:
        return {"model": self._engine.source, "model_type": "vllm"}

    def score(self, input_ids: Any, attention_mask: Any, **_: Any) -> np.ndarray:
        scores = np.zeros(np.shape(input_ids))
        scored = self._engine.score(_unpadded(input_ids, attention_mask))
        for row, logprobs in zip(scores, scored, strict=True):
            row[len(row) - len(logprobs) :] = logprobs
        return scores

    def generate(
        self,
        input_ids: np.ndarray,
        attention_mask: np.ndarray,
        temperature: float,
        max_new_tokens: int,
        bias_tensor: list[dict[Any, float]] | None,
        streamer: Any,
        **sampling: Any,
    ) -> LMTPModelResult:
        unknown = sampling.keys() - _NEUTRAL.keys()
        if unknown:
            raise BackendError(f"vLLM has no sampling parameter {', '.join(sorted(unknown))}.")
        prompts = _unpadded(input_ids, attention_mask)
        room = self._engine.context_length - max(map(len, prompts))
        likeliest = max(call.kwargs.get("top_logprobs", 1) for call in streamer.batch.calls)
        shared = _NEUTRAL | sampling
        shared |= {"temperature": temperature, "max_tokens": max(1, min(max_new_tokens, room))}
        # LMQL knows one end token, and a model may have more.
        shared |= {"logprobs": likeliest, "ignore_eos": True, "stop_token_ids": [self._end]}
        options = [
            shared | {"logit_bias": {int(token): float(value) for token, value in bias.items()}}
            for bias in bias_tensor or [{}] * len(prompts)
        ]
        return self._replay(input_ids, self._engine.generate(prompts, options), streamer)

    def _replay(self, ids: np.ndarray, rows: list[list[Step]], streamer: Any) -> LMTPModelResult:
        """Hand the steps to LMQL: the last in the result, and the others through `streamer`."""
        width = 1 + max(self._end, *(max(step.logprobs) for row in rows for step in row))
        ended = Step(self._end, {self._end: 0.0})
        length = max(map(len, rows))
        for position in range(length):
            steps = [row[position] if position < len(row) else ended for row in rows]
            ids = np.column_stack([ids, [step.token for step in steps]])
            scores = np.full((len(rows), width), -np.inf, np.float32)
            for line, step in zip(scores, steps, strict=True):
                line[list(step.logprobs)] = list(step.logprobs.values())
            if position < length - 1:
                streamer(ids, [scores])
        return LMTPModelResult(sequences=ids, scores=[scores])


def _unpadded(input_ids: Any, attention_mask: Any) -> list[list[int]]:
    rows = zip(np.asarray(input_ids), np.asarray(attention_mask, bool), strict=True)
    return [ids[mask].tolist() for ids, mask in rows]
