"""The counters by which the programs that share a sum find out which of them is last.

A launch needs its counters at 0 and leaves them at 0, so launches that run one after another can
share them. Launches that may overlap must not: each stream has its own, and so has each launch in
a CUDA graph, since a graph can be replayed on any stream.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

_RESERVE = 2**18
"""Enough for the launches of several graphs of a large model."""


@dataclass
class _DeviceCounters:
    by_stream: dict[int, torch.Tensor] = field(default_factory=dict)
    reserve: torch.Tensor | None = None
    """Zeros that no graph has yet. Making them within a capture would add a launch to the graph."""


_devices: defaultdict[torch.device, _DeviceCounters] = defaultdict(_DeviceCounters)
_captured: dict[int, torch.Tensor] = {}
"""A tensor in each storage that graphs point into. Nothing tells us when a graph is gone."""
_lock = threading.Lock()


def take(count: int, device: torch.device) -> torch.Tensor:
    """At least `count` zeros, for one launch on the current stream."""
    with _lock:
        pool = _devices[device]
        if is_capturing(device):
            return _take_from_reserve(pool, count, device)
        if pool.reserve is None or pool.reserve.numel() < _RESERVE // 2:
            pool.reserve = _zeros(_RESERVE, device)
        stream = current_stream(device)
        zeros = pool.by_stream.get(stream)
        if zeros is None or zeros.numel() < count:
            zeros = pool.by_stream[stream] = _zeros(count, device)
        return zeros


def reset() -> None:
    """Forget the counters that no graph uses, which may not be 0 or may not stay so.

    A faulty kernel leaves them in any state, and vLLM's sleep mode discards what was allocated
    while a model loaded.
    """
    with _lock:
        _devices.clear()


@contextmanager
def short_lived_graphs() -> Iterator[None]:
    """Take back the counters of the graphs captured within, which must be gone by the end."""
    with _lock:
        captured = dict(_captured)
        reserves = {device: pool.reserve for device, pool in _devices.items()}
    try:
        yield
    finally:
        with _lock:
            for address in _captured.keys() - captured.keys():
                del _captured[address]
            for device, pool in _devices.items():
                pool.reserve = reserves.get(device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def current_stream(device: torch.device) -> int:
    """The stream's handle, as Triton gets it. Making a `torch.cuda.Stream` is slow."""
    if device.type != "cuda":
        return 0
    if device.index is None:
        return torch.cuda.current_stream().cuda_stream
    return torch._C._cuda_getCurrentRawStream(device.index)


def _take_from_reserve(pool: _DeviceCounters, count: int, device: torch.device) -> torch.Tensor:
    if pool.reserve is None or len(pool.reserve) < count:
        return _zeros(count, device)  # The graph owns these, and zeroes them in every replay.
    taken, pool.reserve = pool.reserve[:count], pool.reserve[count:]
    _captured[taken.untyped_storage().data_ptr()] = taken
    return taken


def _zeros(count: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int32, device=device)
