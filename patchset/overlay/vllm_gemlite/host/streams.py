"""`LLM.stream()`."""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.sampling_params import RequestOutputKind, SamplingParams

from vllm_gemlite.host.switchboard import Switchboard

if TYPE_CHECKING:
    from vllm.inputs import PromptType
    from vllm.lora.request import LoRARequest
    from vllm.outputs import RequestOutput

_creating = threading.Lock()


class Stream:
    """An iterator over one request's outputs, each with the text and tokens that are new."""

    def __init__(self, board: Switchboard, name: str, render: Callable[[], dict[str, Any]]) -> None:
        self._board, self._name = board, name
        self._outputs = board.open(name, render)
        weakref.finalize(self, board.abandon, name).atexit = False

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> RequestOutput:
        self._board.fill(self._name, self._outputs)
        try:
            output: RequestOutput = self._outputs.popleft()
        except IndexError:
            raise StopIteration from None
        return output

    def close(self) -> None:
        """Abort the request. Any thread may call this."""
        self._board.close(self._name)
        self._outputs.clear()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stream(
    self: Any,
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

    def render() -> dict[str, Any]:
        rendered = self._preprocess_cmpl_one(prompt, tokenization_kwargs, mm_processor_kwargs)
        lora = self._resolve_mm_lora(rendered, lora_request)
        return {"prompt": rendered, "params": params, "lora_request": lora, "priority": priority}

    with _creating:
        if not hasattr(self, "_switchboard"):
            self._switchboard = Switchboard(self.llm_engine)
    return Stream(self._switchboard, str(next(self.request_counter)), render)
