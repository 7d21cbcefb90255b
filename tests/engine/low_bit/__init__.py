"""Tests of the kernels that need only torch and Triton. The GPU bundle carries them."""

import contextlib

import pytest
import torch
import triton
from packaging.version import Version

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

if DEVICE == "cpu":
    from vllm_cpu_testbed import gemlite_support
    from vllm_cpu_testbed.pretend_gpu import present as gpu_present

    gemlite_support.install()
else:
    gpu_present = contextlib.nullcontext


def can_run(format, dtype=torch.float16):
    """Triton 3.6 cannot compile NVFP4's product for sm_90. The wheel comes with a later one."""
    from vllm_gemlite.formats.catalog import FORMATS
    from vllm_gemlite.gemm import device

    if "nvfp4" in format and Version(triton.__version__) < Version("3.7"):
        return False
    return FORMATS[format].min_capability(dtype) <= device.current().capability


def long(*cases):
    """Cases of a parametrized test that only `make test-long` runs. A tuple is several values."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.long)
        for case in cases
    ]


def require(format, dtype=torch.float16):
    if not can_run(format, dtype):
        pytest.skip(f"this GPU or this Triton is too old for {format}")
