"""Answers for what gemlite and Triton ask about the GPU."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

# The most that one program may use, from NVIDIA's CUDA programming guide.
_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}
# In a cubin, this attribute's header is followed by a symbol's index and its registers per thread.
_REGISTER_COUNT = re.compile(rb"\x04\x2f\x08\x00.{2}\x00\x00(.)\x00\x00\x00", re.DOTALL)


@dataclass(frozen=True)
class Gpu:
    """A Triton driver for which kernels are compiled and checked, and then not launched."""

    name: str = "CPU testbed"
    capability: int = 90
    sm_count: int = 4

    @property
    def shared_memory(self) -> int:
        return _SHARED_KIB[self.capability] * 1024

    @property
    def utils(self) -> SimpleNamespace:
        return SimpleNamespace(
            get_device_properties=lambda _device: {"max_shared_mem": self.shared_memory},
            load_binary=lambda _name, cubin, *_: (object(), object(), _registers(cubin), 0, 1024),
            unload_module=lambda _module: None,
        )

    def launcher_cls(self, *_: Any) -> Any:
        return lambda *_: None

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # Triton caches compiled kernels by device.

    def get_current_stream(self, _device: int | None = None) -> int:
        return 0

    def get_benchmarker(self) -> Any:
        return lambda *_, **__: [1.0, 1.0, 1.0]


def _registers(cubin: bytes) -> int:
    return max(map(ord, _REGISTER_COUNT.findall(cubin)))


installed = Gpu()
"""To pretend to another, set this before gemlite is imported."""


@contextmanager
def present() -> Iterator[None]:
    """Triton keeps the driver. Torch is fooled only for now, so that vLLM still sees no GPU."""
    triton.runtime.driver.set_active(installed)
    major, minor = divmod(installed.capability, 10)
    properties = SimpleNamespace(
        name=installed.name, major=major, minor=minor, multi_processor_count=installed.sm_count
    )
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(major, minor)),
        mock.patch("torch.cuda.get_device_properties", return_value=properties),
    ):
        yield
