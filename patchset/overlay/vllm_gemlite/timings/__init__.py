"""llama.cpp's `timings` object, on vLLM's OpenAI-compatible replies."""

from vllm_gemlite.timings.hooks import timed_batch, timed_reply, timed_stream

__all__ = ["timed_batch", "timed_reply", "timed_stream"]
