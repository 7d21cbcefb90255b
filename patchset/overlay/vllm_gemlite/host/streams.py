"""`LLM.stream()`."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from typing import TYPE_CHECKING, Any, cast

from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from vllm_gemlite.host.shared_engine import Reader, SharedEngine

if TYPE_CHECKING:
    from vllm.entrypoints.llm import LLM
    from vllm.inputs import PromptType
    from vllm.lora.request import LoRARequest


class Stream(itertools.chain[RequestOutput]):
    """An iterator over one request's outputs, each with the text and tokens that are new.

    The iteration is `chain`'s. A method of ours could be interrupted as it begins, before any
    `try`, and the traceback would then keep the stream, and so its request, alive.
    """

    def __new__(cls, engine: SharedEngine, reader: Reader) -> Stream:
        return super().__new__(cls, iter(functools.partial(_next_output, engine, reader), None))

    def __init__(self, engine: SharedEngine, reader: Reader) -> None:
        self._engine = engine
        self._reader = reader
        engine.close_when_dropped(reader, self)

    def close(self) -> None:
        """Abort the request. Any thread may call this."""
        self._engine.close(self._reader)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _next_output(engine: SharedEngine, reader: Reader) -> RequestOutput | None:
    """None at the end. An exception closes the stream, as it does a generator."""
    try:
        engine.wait_for_output(reader)
        with contextlib.suppress(IndexError):
            return cast(RequestOutput, reader.outputs.popleft())
    except BaseException:
        engine.close(reader)
        raise
    return None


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

    def add() -> None:
        request_id = str(next(self.request_counter))
        rendered = self._preprocess_cmpl_one(prompt, tokenization_kwargs, mm_processor_kwargs)
        lora = self._resolve_mm_lora(rendered, lora_request)
        engine.add_request(request_id, rendered, params, lora_request=lora, priority=priority)

    reader = Reader()
    try:
        engine.run(lambda: reader.run(add))
        return Stream(engine, reader)
    except BaseException:
        engine.close(reader)
        raise
