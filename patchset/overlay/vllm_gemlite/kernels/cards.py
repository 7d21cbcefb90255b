"""The GPU that this process uses."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    processors: int
    l2_bytes: int


def current() -> Card | None:
    """None without an NVIDIA GPU."""
    if not torch.version.cuda or not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Card(gpu.name, gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.L2_cache_size)
