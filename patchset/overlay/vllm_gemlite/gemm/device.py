"""The GPU that this process uses."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    sm_count: int
    l2_bytes: int


def current() -> Gpu | None:
    """The current CUDA device, or None without an NVIDIA GPU."""
    if not torch.version.cuda or not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Gpu(gpu.name, gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.L2_cache_size)


def require() -> Gpu:
    """The current CUDA device. Raises without one."""
    if (gpu := current()) is None:
        raise RuntimeError("gemlite needs an NVIDIA GPU.")
    return gpu
