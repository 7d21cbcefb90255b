"""Tests of the kernels that need only torch and Triton. The GPU bundle carries them."""

import contextlib

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

if DEVICE == "cpu":
    from vllm_cpu_testbed import gemlite_support
    from vllm_cpu_testbed.pretend_gpu import present as gpu_present

    gemlite_support.install()
else:
    gpu_present = contextlib.nullcontext


def require(format, dtype=torch.float16):
    """Skip the test on a GPU that is too old for the format."""
    from vllm_gemlite.kernels import cards, formats

    if formats.FORMATS[format].min_capability(dtype) > cards.current().capability:
        pytest.skip(f"this GPU cannot run {format}")
