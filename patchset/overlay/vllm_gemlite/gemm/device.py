"""The GPU that this process uses."""

from dataclasses import dataclass

import torch

# From NVIDIA's CUDA programming guide. Other architectures have 100 KiB and 48 warps.
_SHARED_KIB_PER_SM = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}
_WARPS_PER_SM = {80: 64, 90: 64, 100: 64, 103: 64}
_RESERVED_SHARED_BYTES = 1024
_REGISTERS_PER_SM = 65536


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    sm_count: int
    l2_bytes: int

    @property
    def shared_bytes_per_sm(self) -> int:
        return _SHARED_KIB_PER_SM.get(self.capability, 100) * 1024

    def resident_programs(self, warps: int, registers: int, shared_bytes: int) -> int:
        """How many programs of a loaded kernel an SM holds at once. `registers` is per thread."""
        by_registers = _REGISTERS_PER_SM // ((registers + -registers % 8) * 32 * warps)
        by_shared_memory = self.shared_bytes_per_sm // (shared_bytes + _RESERVED_SHARED_BYTES)
        by_warps = _WARPS_PER_SM.get(self.capability, 48) // warps
        return max(min(by_registers, by_shared_memory, by_warps), 1)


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
