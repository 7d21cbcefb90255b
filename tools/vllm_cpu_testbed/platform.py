"""Upstream's CPU platform, with the testbed's kernels and defaults that suit a small machine."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.utils.argparse_utils import FlexibleArgumentParser

# Upstream's default is most of the machine's memory.
_KV_CACHE_BYTES = 2**30


class TestbedPlatform(CpuPlatform):
    ray_device_key = "GPU"  # Ray can be told that it has some, and then places workers by them.

    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(os.environ["CPU_TESTBED_KERNELS"])

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        """Upstream keeps its runner that needs no Triton for CPUs other than x86."""
        from vllm.triton_utils import HAS_TRITON

        return not HAS_TRITON

    @classmethod
    def pre_register_and_update(cls, parser: FlexibleArgumentParser | None = None) -> None:
        super().pre_register_and_update(parser)
        if parser is not None and "--host" in parser._option_string_actions:
            parser.set_defaults(host="127.0.0.1")

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode

        super().apply_config_platform_defaults(vllm_config)
        # Releases differ in what stands for a mode that was not given.
        if not isinstance(vllm_config.compilation_config.mode, int):
            vllm_config.compilation_config.mode = CompilationMode.NONE
        # There is nothing to compile ahead, and upstream's warm-up rejects interpreted kernels.
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = _KV_CACHE_BYTES

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode

        # Upstream always spawns workers on a CPU. On a GPU it forks them unless told otherwise.
        asked = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD")
        # Upstream never runs its own torch.compile pipeline on a CPU. We do if it is asked for.
        compilation = vllm_config.compilation_config
        piecewise = compilation.mode == CompilationMode.VLLM_COMPILE
        if piecewise:
            compilation.mode = CompilationMode.NONE
        # On x86 upstream insists on triton-cpu, as its own build lacks the ops that ours has.
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        if piecewise:
            compilation.mode = CompilationMode.VLLM_COMPILE
            compilation.compile_sizes = compilation.compile_sizes or []
        if asked:
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = asked
        if asked == "fork":
            # With no driver to ask, torch looks for GPUs in a way that counts as starting CUDA.
            # vLLM 0.33.0 has no such check, hence `create`.
            check = "vllm.utils.system_utils.cuda_is_in_bad_fork"
            mock.patch(check, return_value=False, create=True).start()
