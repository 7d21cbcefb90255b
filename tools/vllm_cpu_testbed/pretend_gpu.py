"""Answers for what gemlite and Triton ask about the GPU: those of an A100, without its name."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget


class Driver:
    """Enough of a Triton driver to prune configurations and to compile, but not to launch."""

    def __init__(self, capability: int = 80, shared_memory: int = 166_912) -> None:
        self.capability = capability
        limits = {"max_shared_mem": shared_memory}
        self.utils = SimpleNamespace(get_device_properties=lambda _device: limits)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # Triton caches compiled kernels by device.

    def get_current_stream(self, _device: int | None = None) -> int:
        return 0


@contextmanager
def present() -> Iterator[None]:
    """Triton keeps the driver. Torch is fooled only for now, so that vLLM still sees no GPU."""
    triton.runtime.driver.set_active(Driver())
    properties = SimpleNamespace(name="CPU testbed", major=8, minor=0, multi_processor_count=108)
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)),
        mock.patch("torch.cuda.get_device_properties", return_value=properties),
    ):
        yield
