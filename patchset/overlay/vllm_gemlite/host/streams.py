"""`LLM.stream()`."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from vllm.sampling_params import RequestOutputKind, SamplingParams

from vllm_gemlite.host.shared_engine import SharedEngine

if TYPE_CHECKING:
    from vllm.entrypoints.llm import LLM
    from vllm.inputs import PromptType
    from vllm.lora.request import LoRARequest
    from vllm.outputs import RequestOutput


class Stream:
    """An iterator over one request's outputs, each with the text and tokens that are new."""

    def __init__(
        self, engine: SharedEngine, request_id: str, outputs: deque[RequestOutput]
    ) -> None:
        self._engine = engine
        self._request_id = request_id
        self._outputs = outputs
        weakref.finalize(self, engine.close_stream_soon, request_id).atexit = False

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> RequestOutput:
        self._engine.wait_for_output(self._request_id, self._outputs)
        try:
            return self._outputs.popleft()
        except IndexError:
            raise StopIteration from None

    def close(self) -> None:
        """Abort the request. Any thread may call this."""
        self._engine.close_stream(self._request_id)
        self._outputs.clear()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stream(
    self: LLM,
    prompt: PromptType,
    sampling_params: SamplingParams | None = None,
    *,
    lora_request: LoRARequest | None = None,
    priority: int = 0,
    tokenization_kwargs: dict[str, Any] | None = None,
    mm_processor_kwargs: dict[str, Any] | None = None,
) -> Stream:
    """Generate from one prompt, and yield the tokens as they come.

    The arguments are those of `generate`. It needs no event loop and disturbs none. Streams may
    be open together, in any threads; closing one, or dropping it, aborts its request.
    """
    if self.model_config.runner_type != "generate":
        raise RuntimeError("LLM.stream() needs a generative model. Try `runner='generate'`.")
    if isinstance(prompt, list | tuple) and not all(isinstance(item, int) for item in prompt):
        raise TypeError("LLM.stream() takes one prompt. Open a stream for each.")
    params = copy.copy(sampling_params or self.get_default_sampling_params())
    params.output_kind = RequestOutputKind.DELTA

    engine = self.llm_engine
    if not isinstance(engine, SharedEngine):
        raise TypeError("LLM.stream() needs the engine that LLM made, but it has been replaced.")
    with engine.locked():  # Tokenizers are not thread-safe either.
        request_id = str(next(self.request_counter))
        rendered = self._preprocess_cmpl_one(prompt, tokenization_kwargs, mm_processor_kwargs)
        lora_request = self._resolve_mm_lora(rendered, lora_request)
        outputs = engine.open_stream(request_id, rendered, params, lora_request, priority)
    return Stream(engine, request_id, outputs)
