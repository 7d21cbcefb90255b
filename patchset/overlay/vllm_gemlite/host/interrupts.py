"""Keep Ctrl-C out of the engine, so that it ends one call and the next still works."""

from __future__ import annotations

import multiprocessing
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, TypeVar

from vllm.v1.executor.multiproc_executor import MultiprocExecutor

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

_Result = TypeVar("_Result")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)
_STUCK_SECONDS = 5


def run_uninterrupted(action: Callable[[], _Result]) -> _Result:
    """Run `action` to its end, and only then raise what a signal handler raised meanwhile.

    The handlers themselves run on time. An action that seems stuck yields to a further signal.
    """
    if threading.current_thread() is not threading.main_thread():
        return action()
    installed = {number: signal.getsignal(number) for number in _SIGNALS}
    handlers = {number: handler for number, handler in installed.items() if callable(handler)}
    held: list[BaseException] = []
    held_until = float("inf")

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal held_until
        try:
            handlers[signal.Signals(number)](number, frame)
        except BaseException as error:
            if time.monotonic() > held_until:
                raise
            held.append(error)
            held_until = min(held_until, time.monotonic() + _STUCK_SECONDS)

    try:
        for number in handlers:
            signal.signal(number, hold)
        return action()
    finally:
        held_until = 0  # If an interrupt cuts this block short, `hold` stays but holds nothing.
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:
                signal.signal(number, handler)
        if held:
            raise held[0]


def host_stops_the_engine() -> bool:
    """Return whether this process would shut the engine down if Ctrl-C ended it.

    It would not if the signal kills it outright, nor as a child of `multiprocessing`, which waits
    for its own children first.
    """
    return callable(signal.getsignal(signal.SIGINT)) and multiprocessing.parent_process() is None


def ignore_interrupts(core: EngineCore) -> None:
    """Make the engine's own process and its workers ignore Ctrl-C.

    A terminal or a notebook sends it to the whole process group.
    """
    _ignore_sigint()
    ignore_interrupts_in_workers(core)


def ignore_interrupts_in_workers(core: EngineCore) -> None:
    """Make the workers ignore Ctrl-C, if they are processes in our group."""
    if isinstance(core.model_executor, MultiprocExecutor):
        core.collective_rpc(_ignore_sigint)


def _ignore_sigint(_worker: object = None) -> None:
    if threading.current_thread() is threading.main_thread():  # Under Ray it may not be.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
