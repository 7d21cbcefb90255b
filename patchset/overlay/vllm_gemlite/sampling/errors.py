"""The exception with which this package refuses a request."""

from vllm.exceptions import VLLMValidationError


class InvalidRequestError(VLLMValidationError, ValueError):
    """A server answers this with a 400. A caller of `LLM` may catch either base."""
