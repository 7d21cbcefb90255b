"""A vLLM platform for a machine with no GPU, on which models are built and never run."""

from __future__ import annotations

from typing import TYPE_CHECKING

import vllm.platforms
from vllm.platforms import PlatformEnum
from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class MetaPlatform(CpuPlatform):
    """Not a CPU to vLLM's layers, which would look for kernels that the CUDA wheel lacks."""

    _enum = PlatformEnum.OOT

    @classmethod
    def import_kernels(cls) -> None:
        """There are none."""

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """No engine will start."""


def install() -> None:
    """Call this before anything else of vLLM is imported."""
    vllm.platforms.current_platform = MetaPlatform()
