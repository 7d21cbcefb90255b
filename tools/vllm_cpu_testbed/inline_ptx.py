"""The few lines of PTX in the int4 kernel, which Triton's interpreter refuses."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from vllm_cpu_testbed import small_floats

_FMA_TYPES = {
    "fma.rn.bf16x2 $0, $1, $2, $3;": tl.bfloat16,
    "fma.rn.f16x2 $0, $1, $2, $3;": tl.float16,
}
_HINTS = ("griddepcontrol.", "prefetch.global.", "wgmma.wait_group.")
"""They change when things happen, and no result."""


def install() -> None:
    refuse = stock.InterpreterBuilder.create_inline_asm

    def create_inline_asm(builder: Any, asm: str, constraints: str, values: Any, *rest: Any) -> Any:
        if asm in _FMA_TYPES:
            result = _fma(_FMA_TYPES[asm], values)
        elif asm.startswith(_HINTS):
            shape = values[0].data.shape if values else (1,)
            result = stock.TensorHandle(np.zeros(shape, np.int32), tl.int32)
        else:
            return refuse(builder, asm, constraints, values, *rest)
        return SimpleNamespace(get_result=lambda _index: result)

    stock.InterpreterBuilder.create_inline_asm = create_inline_asm


def _fma(dtype: Any, terms: Any) -> Any:
    """The product of two 16-bit floats is exact in float32, and subnormal numbers are kept."""
    if any(term.dtype.scalar != dtype for term in terms):
        raise TypeError(f"An instruction for {dtype} was given another type.")
    a, b, c = (small_floats.widen(term).data.astype(np.float32) for term in terms)
    if dtype == tl.float16:
        return stock.TensorHandle((a * b + c).astype(np.float16), dtype)
    return small_floats.narrow(a * b + c, dtype)
