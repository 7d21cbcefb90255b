"""Launch one of gemlite's kernels with one of its own tile configurations.

As a program, it compiles them all for real GPUs, which needs Triton's interpreter to be off.
"""

import contextlib
import importlib
from unittest import mock

import torch
from vllm.platforms import current_platform

from checkpoints import Quantized, pack

DEVICE = current_platform.device_type
VENDORED = "vllm_gemlite._vendor.gemlite"
KERNELS = ["GEMM", "GEMM_SPLITK", "GEMV", "GEMV_SPLITK", "GEMV_REVSPLITK"]


def tuner(gemlite, kernel):
    return gemlite.core.GEMLITE_TRITON_MAPPING[kernel].kernel[0]


@contextlib.contextmanager
def only(gemlite, kernel, config):
    """Offer one configuration, twice, since Triton does not prune a list of one."""
    with mock.patch.multiple(tuner(gemlite, kernel), configs=[config, config], cache={}):
        yield


def batch_size(kernel):
    return {"GEMM": 65, "GEMM_SPLITK": 16}.get(kernel, 1)


def int4(gemlite, kernel, inputs, outputs, group, dtype=torch.float16):
    """The kernel's result and the right one."""
    weight = Quantized.random(outputs, inputs, group, dtype, symmetric=False)
    x = torch.randn(batch_size(kernel), inputs).to(dtype)
    tensors = [pack(weight.values).T, weight.scales.T, weight.zeros.T.to(dtype), torch.ones(())]
    code = gemlite.dtypes.TORCH_TO_DTYPE[dtype].value
    meta = [0, 4, inputs if group == -1 else group, 15, 8, code, code, 0, code, 0, 3, 1]
    actual = gemlite.forward_functional(
        x.to(DEVICE),
        None,
        [tensor.contiguous().to(DEVICE) for tensor in tensors],
        meta,
        gemlite.core.GEMLITE_MATMUL_TYPES_MAPPING[kernel],
    )
    return actual.cpu(), x.float() @ weight.dequantize().T


def int8_blocks(gemlite, kernel, inputs, outputs):
    """The same for int8 weights and activations with a scale for each block of 128."""
    rows, blocks = batch_size(kernel), -(-inputs // 128)
    x, weight = (
        torch.randint(-9, 9, s, dtype=torch.int8) for s in ((rows, inputs), (inputs, outputs))
    )
    x_scales, scales = torch.rand(rows, blocks), torch.rand(blocks, 1)
    tensors = [t.to(DEVICE) for t in (x, weight, scales, torch.zeros(1, 0), x_scales)]
    kind = gemlite.DType
    types = [each.value for each in (kind.INT8, kind.FP32, kind.FP32, kind.FP32)]
    forward = gemlite.core.GEMLITE_TRITON_MAPPING[kernel].forward
    actual = forward(*tensors, 8, inputs, 255, 1, *types, 5, 0, True, 408)
    block = torch.arange(inputs) // 128
    return actual.cpu(), (x * x_scales[:, block]) @ (weight * scales[block])


def compile_all():
    from triton.runtime import JITFunction, driver

    from vllm_cpu_testbed.pretend_gpu import Driver

    gemlite, launch = importlib.import_module(VENDORED), JITFunction.run

    def compile_only(function, *args, **kwargs):
        binary = launch(function, *args, **kwargs | {"warmup": True})
        print("compiled", binary.name, binary.metadata.target.arch, len(binary.asm["cubin"]))

    JITFunction.run = compile_only
    for capability in (80, 90, 120):
        driver.set_active(Driver(capability))
        for kernel in KERNELS:
            with only(gemlite, kernel, tuner(gemlite, kernel).configs[0]):
                int4(gemlite, kernel, 576, 40, 64, torch.bfloat16)
                int8_blocks(gemlite, kernel, 384, 40)


if __name__ == "__main__":
    compile_all()
