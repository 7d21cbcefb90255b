"""The cards, and what makes torch, Triton and vLLM believe in one."""

import contextlib
import ctypes
import os
import subprocess
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock


class Card(NamedTuple):
    name: str
    capability: int
    sm_count: int


CARDS = {
    "A100": Card("NVIDIA A100-SXM4-80GB", 80, 108),
    "4090": Card("NVIDIA GeForce RTX 4090", 89, 128),
    "H100": Card("NVIDIA H100 80GB HBM3", 90, 132),
    "B200": Card("NVIDIA B200", 100, 148),
    "5090": Card("NVIDIA GeForce RTX 5090", 120, 170),
}
DRIVER_SYMBOLS = "cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled"
"""Those that vLLM's compiled libraries need in order to load."""


def insert(card, scratch):
    """Call this before vLLM is imported. It cannot be undone."""
    os.environ.pop("CPU_TESTBED_KERNELS", None)
    os.environ |= {
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "FLASHINFER_WORKSPACE_BASE": str(scratch),
        "FLASHINFER_CUDA_ARCH_LIST": str(card.capability / 10),
        "VLLM_CACHE_ROOT": str(scratch),
    }
    _load_driver(scratch)
    _convince_torch(card)
    _convince_triton(card)
    _convince_vllm(card)


def _load_driver(scratch):
    source = "".join(f"int {name}() {{ return 100; }}" for name in DRIVER_SYMBOLS)
    library = scratch / "driver.so"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _convince_torch(card):
    import torch

    major, minor = divmod(card.capability, 10)
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        multi_processor_count=card.sm_count,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
        is_integrated=False,
        shared_memory_per_block_optin=99 << 10,
        uuid=card.name,
    )
    answers = {
        "cuda.get_device_capability": (major, minor),
        "cuda.get_device_properties": properties,
        "cuda.get_device_name": card.name,
        "cuda.current_device": 0,
        "cuda.current_stream": mock.MagicMock(cuda_stream=0),
        "cuda.set_stream": None,
        "cuda.is_current_stream_capturing": False,
        "cuda.device": contextlib.nullcontext(),
        "accelerator.current_device_index": 0,
        "accelerator.synchronize": None,
        "accelerator.empty_cache": None,
        "accelerator.max_memory_allocated": 0,
        "accelerator.memory_allocated": 0,
        "accelerator.memory_reserved": 0,
    }
    for name, answer in answers.items():
        mock.patch(f"torch.{name}", lambda *_, answer=answer, **__: answer).start()
    torch.Tensor.is_cuda = True
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock


def _convince_triton(card):
    import triton.backends

    from vllm_cpu_testbed import gemlite_support, interpreter, pretend_gpu

    pretend_gpu.installed = pretend_gpu.Gpu(*card)
    triton.runtime.driver.set_active(pretend_gpu.installed)
    triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    interpreter.adapt()
    gemlite_support.install()


def _convince_vllm(card):
    import vllm.platforms

    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    assert vllm.platforms.current_platform.is_device_capability(card.capability)
