"""Turn the engine's statistics for one HTTP request into llama.cpp's fields."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.entrypoints.serve.engine.protocol import UsageInfo
    from vllm.outputs import RequestOutput

Timings = dict[str, int | float]

_SHORTEST_MS = 0.001  # llama.cpp's floor for `predicted_ms`.


@dataclass(slots=True)
class _Prompt:
    cached_tokens: int
    sequences: set[int] = field(default_factory=set)
    prefills: set[tuple[float, float]] = field(default_factory=set)
    """When a sequence was first scheduled, and when its first token came."""
    last_token: float = 0.0
    finished: bool = False


class Timer:
    def __init__(self, prompts: int = 1) -> None:
        self._expected = prompts
        self._prompts: dict[int, _Prompt] = {}
        self.finished = False
        """Whether the engine has produced its last output for every prompt."""

    def observe(self, output: RequestOutput, index: int = 0) -> None:
        """Take in a final output or a streamed piece. This runs for every token."""
        if (prompt := self._prompts.get(index)) is None:
            prompt = self._prompts[index] = _Prompt(output.num_cached_tokens or 0)
        for sequence in output.outputs:
            if sequence.token_ids:
                prompt.sequences.add(sequence.index)
        stats = output.metrics
        if stats is not None and 0 < stats.scheduled_ts <= stats.first_token_ts:
            prompt.prefills.add((stats.scheduled_ts, stats.first_token_ts))
            prompt.last_token = max(prompt.last_token, stats.last_token_ts)
        if output.finished:
            prompt.finished = True
            self.finished = sum(p.finished for p in self._prompts.values()) == self._expected

    def timings(self, usage: UsageInfo | None) -> Timings | None:
        """None when the engine kept no statistics. The counts are `usage`'s, so the two agree."""
        prompts = self._prompts.values()
        if usage is None or not self.finished or not all(p.prefills for p in prompts):
            return None
        prefills = sorted(interval for prompt in prompts for interval in prompt.prefills)
        total_ms = (max(prompt.last_token for prompt in prompts) - prefills[0][0]) * 1000
        prompt_ms = _covered(prefills) * 1000
        predicted_ms = max(total_ms - prompt_ms, _SHORTEST_MS)

        cache_n = sum(prompt.cached_tokens for prompt in prompts)
        prompt_n = usage.prompt_tokens - cache_n
        predicted_n = usage.completion_tokens or 0
        # A sequence's first token comes out of the prompt's last step, and costs no time here.
        steps = predicted_n - sum(len(prompt.sequences) for prompt in prompts)
        return {
            "cache_n": cache_n,
            "prompt_n": prompt_n,
            "prompt_ms": prompt_ms,
            "prompt_per_token_ms": _ratio(prompt_ms, prompt_n),
            "prompt_per_second": _ratio(1000 * prompt_n, prompt_ms),
            "predicted_n": predicted_n,
            "predicted_ms": predicted_ms,
            "predicted_per_token_ms": _ratio(predicted_ms, steps),
            "predicted_per_second": _ratio(1000 * steps, predicted_ms),
        }


def _covered(ordered: Iterable[tuple[float, float]]) -> float:
    """The time during which at least one of the intervals was under way."""
    total = reached = 0.0
    for start, end in ordered:
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else 0.0
