"""bfloat16 for Triton's interpreter, which stores it as uint16 and computes on the raw bits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

Builder = stock.InterpreterBuilder
Handle = stock.TensorHandle


def install() -> None:
    """Each operation on bfloat16 is done in float32, and its result rounded back."""
    cast, binary, atomic = Builder.cast_impl, Builder.binary_op, Builder.create_atomic_rmw
    dot, fma = Builder.create_dot, Builder.create_fma

    def cast_impl(builder: Any, value: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            return _narrow(_widen(value).data)
        return cast(builder, _widen(value), target)

    def binary_op(builder: Any, left: Any, right: Any, operator: Callable[..., Any]) -> Any:
        result = binary(builder, _widen(left), _widen(right), operator)
        return _narrow(result.data) if _is_bf16(left) and result.data.dtype != bool else result

    def create_fma(builder: Any, *terms: Any) -> Any:
        result = fma(builder, *map(_widen, terms))
        return _narrow(result.data) if _is_bf16(terms[-1]) else result

    def create_dot(builder: Any, left: Any, right: Any, *rest: Any) -> Any:
        return dot(builder, _widen(left), _widen(right), *rest)

    def create_atomic_rmw(builder: Any, operation: Any, *args: Any) -> Any:
        pointers, value, mask = args[:3]
        if not _is_bf16(value):
            return atomic(builder, operation, *args)
        before = builder.create_masked_load(pointers, mask, None, None, None, False)
        total = binary_op(builder, before, value, np.add)  # The only atomic there is for bfloat16.
        builder.create_masked_store(pointers, total, mask, None, None)
        return before

    for method in (cast_impl, binary_op, create_fma, create_dot, create_atomic_rmw):
        setattr(Builder, method.__name__, method)
    Builder.get_bf16 = lambda _builder, value: _narrow(np.array([value]))


def _is_bf16(value: Any) -> bool:
    return bool(value.dtype.scalar.is_bf16())


def _widen(value: Any) -> Any:
    if not _is_bf16(value):
        return value
    return Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values: Any) -> Any:
    """Round to the nearest, and ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return Handle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)
