"""Class attributes that today's patches declare, and the earlier ones do not."""

from vllm.entrypoints.generate.base.serving import GenerateBaseServing
from vllm.outputs import CompletionOutput


def declare_attributes() -> None:
    """Add those that every endpoint reads."""
    GenerateBaseServing.enable_timings = None  # type: ignore[attr-defined]
    CompletionOutput.stats = None
    CompletionOutput.num_cached_tokens = None
