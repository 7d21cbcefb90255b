"""What Triton's interpreter lacks for the kernels that only a real card would be given."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from vllm_cpu_testbed import interpreter
from vllm_gemlite.formats import quantizers
from vllm_gemlite.formats.catalog import FORMATS

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
EVEN_FIRST = np.array([0, 2, 4, 6, 1, 3, 5, 7])


def fp4_pairs(words):
    """Blackwell's conversion of two halves to a byte: to the nearest, ties to even, saturating."""
    halves = np.ascontiguousarray(words)[..., None].view(np.float16)
    sizes = np.fmin(np.abs(halves), 6)[..., None]
    codes = EVEN_FIRST[np.abs(sizes - FP4[EVEN_FIRST]).argmin(-1)] | np.signbit(halves) << 3
    return (codes[..., 0] | codes[..., 1] << 4).astype(np.int32)


def mxfp4_quantize(weight):
    """The interpreter cannot run vLLM's quantizer, whose layout is that of a checkpoint."""
    operands = quantizers.quantize(weight, FORMATS["mxfp4.a16"])
    return operands.weight.T, operands.scales.contiguous()


def install():
    other_asm = stock.InterpreterBuilder.create_inline_asm

    def create_inline_asm(builder, asm, constraints, values, *rest):
        if "cvt.rn.satfinite.e2m1x2.f16x2" not in asm:
            return other_asm(builder, asm, constraints, values, *rest)
        result = stock.TensorHandle(fp4_pairs(values[0].data), tl.int32)
        return SimpleNamespace(get_result=lambda _index: result)

    stock.InterpreterBuilder.create_inline_asm = create_inline_asm
    tl.extra.cuda.libdevice.round = interpreter.libdevice.round
    online = "vllm.model_executor.layers.quantization.online"
    mock.patch(f"{online}.mxfp4.mxfp4_quantize", mxfp4_quantize).start()
