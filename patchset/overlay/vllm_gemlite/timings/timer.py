"""Turn the engine's statistics for one HTTP request into llama.cpp's fields."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm.entrypoints.serve.engine.protocol import UsageInfo
    from vllm.outputs import RequestOutput
    from vllm.v1.metrics.stats import RequestStateStats

Timings = dict[str, int | float]

_SHORTEST_MS = 0.001  # llama.cpp's floor for `predicted_ms`.


class Counts(NamedTuple):
    """Numbers of tokens."""

    prompt: int
    generated: int


class Timer:
    """Collects the engine's outputs for one HTTP request, and computes its `timings`.

    It needs the last output of each sequence; for running values, every output.
    """

    def __init__(self, prompts: int = 1) -> None:
        self._unfinished = prompts
        self._prompts: dict[Hashable, RequestOutput] = {}
        self._sequences: dict[tuple[Hashable, int], RequestStateStats | None] = {}
        self._computed: dict[Hashable, dict[int, int]] = {}
        """For a prompt with `n` above 1, how many of its tokens each sequence computed."""
        self.per_token = False
        """Whether running values are wanted, for a caller that cannot see the request."""
        self.finished = False
        """Whether the engine has produced its last output for every prompt."""

    def observe(self, output: RequestOutput, prompt: Hashable = 0) -> None:
        """Record an output of the request's `prompt`."""
        self._prompts[prompt] = output
        for sequence in output.outputs:
            # With `n` above 1, `metrics` is about whichever sequence spoke last.
            self._sequences[prompt, sequence.index] = sequence.stats or output.metrics
            if sequence.num_cached_tokens is not None:
                computed = _length(output) - sequence.num_cached_tokens
                self._computed.setdefault(prompt, {})[sequence.index] = computed
        if output.finished:
            self._unfinished -= 1
        self.finished = self._unfinished <= 0

    def prompt_tokens(self) -> int:
        """Return the total length of the prompts that it has seen."""
        return sum(map(_length, self._prompts.values()))

    def so_far(self) -> Timings | None:
        """Return the running values, by the engine's own counts."""
        generated = sum(s.num_generation_tokens for s in self._sequences.values() if s)
        return self.timings(Counts(self.prompt_tokens(), generated))

    def final(self, usage: UsageInfo | None) -> Timings | None:
        """Return the values for a reply's `usage`, or None if the request was cut short."""
        if usage is None or not self.finished:
            return None
        return self.timings(Counts(usage.prompt_tokens, usage.completion_tokens or 0))

    def timings(self, counts: Counts) -> Timings | None:
        """Return the fields for these token counts, or None if the engine kept no statistics."""
        if not self._sequences:
            return None
        prefills, runs, drafted, accepted = [], [], 0, 0
        for stats in self._sequences.values():
            if stats is None or not 0 < stats.scheduled_ts <= stats.first_token_ts:
                return None
            prefills.append((stats.scheduled_ts, stats.first_token_ts))
            runs.append((stats.scheduled_ts, stats.last_token_ts))
            drafted += stats.drafts[0]
            accepted += stats.drafts[1]
        prompt_ms = 1000 * _covered(prefills)
        predicted_ms = max(1000 * _covered(runs) - prompt_ms, _SHORTEST_MS)

        cache_n, repeated = self._cached_and_repeated()
        prompt_n = counts.prompt - cache_n
        computed = prompt_n + repeated
        # A sequence's first token comes out of the prompt's last step, and costs no time here.
        steps = max(counts.generated - len(runs), 0)
        timings: Timings = {
            "cache_n": cache_n,
            "prompt_n": prompt_n,
            "prompt_ms": prompt_ms,
            "prompt_per_token_ms": _ratio(prompt_ms, computed),
            "prompt_per_second": _ratio(1000 * computed, prompt_ms),
            "predicted_n": counts.generated,
            "predicted_ms": predicted_ms,
            "predicted_per_token_ms": _ratio(predicted_ms, steps),
            "predicted_per_second": _ratio(1000 * steps, predicted_ms),
        }
        if drafted:
            timings["draft_n"] = drafted
            timings["draft_n_accepted"] = accepted
        return timings

    def _cached_and_repeated(self) -> tuple[int, int]:
        """Return the prompt tokens found in the cache, and those computed beyond `usage`'s count.

        `usage` counts a prompt once, however many sequences computed it.
        """
        cached = repeated = 0
        for prompt, output in self._prompts.items():
            hits = output.num_cached_tokens or 0
            cached += hits
            if prompt in self._computed:
                repeated += sum(self._computed[prompt].values()) - (_length(output) - hits)
        return cached, repeated


def _length(output: RequestOutput) -> int:
    return len(output.prompt_token_ids or ()) + len(output.encoder_prompt_token_ids or ())


def _covered(intervals: Iterable[tuple[float, float]]) -> float:
    """Return the time during which at least one of the intervals was under way."""
    total = reached = 0.0
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else 0.0
