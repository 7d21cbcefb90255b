"""bfloat16 and FP8 for Triton's interpreter, which computes on their raw bits or misrounds them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock

Builder = stock.InterpreterBuilder
Handle = stock.TensorHandle

_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
_FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4_VALUES = np.concatenate([_FP4_VALUES, -_FP4_VALUES])


def install() -> None:
    """Each operation is done in float32, and its result rounded back."""
    cast, binary, atomic = Builder.cast_impl, Builder.binary_op, Builder.create_atomic_rmw
    dot, fma, convert = Builder.create_dot, Builder.create_fma, Builder.create_fp_to_fp

    def cast_impl(builder: Any, value: Any, target: Any) -> Any:
        if _is_small(target):
            return narrow(widen(value).data, target)
        return cast(builder, widen(value), target)

    def create_fp_to_fp(builder: Any, value: Any, target: Any, rounding: Any) -> Any:
        if _is_small(target) or _is_small(value.dtype):
            return cast_impl(builder, value, target)
        return convert(builder, value, target, rounding)

    def binary_op(builder: Any, left: Any, right: Any, operator: Callable[..., Any]) -> Any:
        result = binary(builder, widen(left), widen(right), operator)
        is_number = _is_small(left.dtype) and result.data.dtype != bool
        return narrow(result.data, left.dtype) if is_number else result

    def create_fma(builder: Any, *terms: Any) -> Any:
        result = fma(builder, *map(widen, terms))
        return narrow(result.data, terms[-1].dtype) if _is_small(terms[-1].dtype) else result

    def create_dot(builder: Any, left: Any, right: Any, *rest: Any) -> Any:
        return dot(builder, widen(left), widen(right), *rest)

    def create_dot_scaled(_builder: Any, *args: Any) -> Any:
        left, left_scales, _, right, right_scales, *_, total = args
        columns = Handle(right.data.T, right.dtype)
        product = _microscaled(left, left_scales) @ _microscaled(columns, right_scales).T
        return Handle(product + total.data, tl.float32)

    def create_atomic_rmw(builder: Any, operation: Any, *args: Any) -> Any:
        pointers, value, mask = args[:3]
        if not _is_small(value.dtype):
            return atomic(builder, operation, *args)
        before = builder.create_masked_load(pointers, mask, None, None, None, False)
        total = binary_op(builder, before, value, np.add)  # The only atomic there is for bfloat16.
        builder.create_masked_store(pointers, total, mask, None, None)
        return before

    conversions = cast_impl, create_fp_to_fp
    arithmetic = binary_op, create_fma, create_dot, create_dot_scaled, create_atomic_rmw
    for method in (*conversions, *arithmetic):
        setattr(Builder, method.__name__, method)
    Builder.get_bf16 = lambda _builder, value: narrow(np.array([value]), tl.bfloat16)


def _is_small(dtype: Any) -> bool:
    return bool(dtype.scalar.is_bf16() or dtype.scalar.is_fp8e4nv())


def widen(value: Any) -> Any:
    if value.dtype.scalar.is_bf16():
        return Handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return Handle(_FP8_VALUES[value.data], tl.float32) if _is_small(value.dtype) else value


def narrow(values: Any, dtype: Any) -> Any:
    """Round to the nearest, and ties to even. A GPU saturates FP8."""
    values = values.astype(np.float32)
    if dtype.scalar.is_fp8e4nv():
        small = torch.from_numpy(values).clamp(-448, 448).to(torch.float8_e4m3fn)
        return Handle(small.view(torch.uint8).numpy(), tl.float8e4nv)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return Handle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _microscaled(values: Any, scales: Any) -> Any:
    """The numbers in an operand of `dot_scaled` whose last dimension is K."""
    numbers = widen(values).data
    if values.dtype.scalar.is_uint8():
        numbers = _FP4_VALUES[np.stack([numbers & 15, numbers >> 4], -1)].reshape(len(numbers), -1)
    if scales is None:
        return numbers.astype(np.float32)
    factors = widen(scales).data
    if not _is_small(scales.dtype):
        factors = np.exp2(factors.astype(np.float32) - 127)
    return numbers * np.repeat(factors, numbers.shape[1] // factors.shape[1], 1)
