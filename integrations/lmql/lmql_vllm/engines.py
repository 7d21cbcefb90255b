"""What the backend needs of vLLM, wherever that runs."""

from typing import Any, NamedTuple, Protocol


class BackendError(RuntimeError):
    """vLLM cannot be reached, or has refused a request."""


class Step(NamedTuple):
    """One generated token."""

    token: int
    logprobs: dict[int, float]
    """Of the token and of the likeliest others, after the mask."""


class Engine(Protocol):
    source: str
    """Where the model was loaded from."""
    context_length: int

    def generate(self, prompts: list[list[int]], options: list[dict[str, Any]]) -> list[list[Step]]:
        """Return the steps generated for each prompt.

        `options` are fields that `SamplingParams` and the completions API have in common.
        """

    def score(self, prompts: list[list[int]]) -> list[list[float]]:
        """Return the log probability of each token but the first."""
