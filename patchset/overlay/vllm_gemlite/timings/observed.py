"""Show the engine's outputs to a timer on their way to a handler."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Generic, TypeVar, cast

from vllm.outputs import RequestOutput

from vllm_gemlite.timings.timer import Timer

_Output = TypeVar("_Output", RequestOutput, tuple[int, RequestOutput])
Outputs = AsyncGenerator[RequestOutput, None]


class Observed(Generic[_Output]):
    """Passes on engine outputs, and shows a timer all of them or only the last of each prompt.

    An output belongs to `prompt`, unless it comes paired with a number. This is not a generator,
    so dropping it leaves the engine's generator to be closed just as in stock vLLM.
    """

    def __init__(
        self, outputs: AsyncIterator[_Output], timer: Timer, every_output: bool, prompt: int = 0
    ) -> None:
        self._outputs: AsyncIterator[_Output] = outputs
        self._next: Callable[[], Awaitable[_Output]] = aiter(outputs).__anext__
        self._timer = timer
        self._every_output = every_output
        self._prompt = prompt

    def __aiter__(self) -> Observed[_Output]:
        return self

    async def __anext__(self) -> _Output:
        item = await self._next()
        if isinstance(item, tuple):
            prompt, output = item
        else:
            prompt, output = self._prompt, item
        if output.finished or self._every_output:
            self._timer.observe(output, prompt)
        return item

    async def aclose(self) -> None:
        """Close the engine's generator, which aborts its request."""
        await cast("AsyncGenerator[_Output, None]", self._outputs).aclose()


def observe_each(generators: list[Outputs], timer: Timer) -> list[Outputs]:
    """Return stand-ins for the generators of a request's prompts."""
    return [
        cast("Outputs", Observed(outputs, timer, every_output=False, prompt=prompt))
        for prompt, outputs in enumerate(generators)
    ]
