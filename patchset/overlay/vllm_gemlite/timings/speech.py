"""`timings` for transcriptions and translations, where each piece of long audio is a prompt.

The counts are the engine's. These routes' `usage` is in seconds, or estimates the audio's tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec

from vllm_gemlite.timings.observed import Outputs, observe_each
from vllm_gemlite.timings.replies import Reply, with_timings
from vllm_gemlite.timings.sse import Events, with_final_timings
from vllm_gemlite.timings.timer import Timer

_P = ParamSpec("_P")


class SpeechTimer:
    """Times one request, provided that the handler reads `generators` in place of its own."""

    def __init__(self, generators: list[Outputs], enabled: bool) -> None:
        self._timer = Timer(len(generators))
        self._enabled = enabled
        self.generators = observe_each(generators, self._timer) if enabled else generators

    def timed_stream(self, method: Callable[_P, Events]) -> Callable[_P, Events]:
        """Return a method that makes the same server-sent events, with `timings`."""

        def timed(*args: _P.args, **kwargs: _P.kwargs) -> Events:
            return with_final_timings(method(*args, **kwargs), self._timer, self._timer.so_far)

        return timed if self._enabled else method

    def timed_reply(self, reply: Reply) -> Reply:
        """Return the reply with `timings`."""
        return with_timings(reply, self._timer.so_far())
