import os

import pytest
import torch
from vllm.model_executor.layers.utils import check_cpu_sgl_kernel
from vllm.platforms import current_platform


@pytest.mark.skipif("CPU_TESTBED_KERNELS" not in os.environ, reason="needs the CPU testbed")
def test_a_processor_with_amx_gets_only_the_kernels_that_were_compiled(monkeypatch):
    assert current_platform.is_cpu()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_tile": True})
    assert not check_cpu_sgl_kernel(64, 64, torch.bfloat16)
