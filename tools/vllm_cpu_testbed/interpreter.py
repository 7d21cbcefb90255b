"""Make Triton's interpreter a faithful and strict stand-in for a GPU.

It gains bfloat16 and FP8 arithmetic, the int4 kernel's lines of PTX, and loop counters that are
tensors as in compiled code. For gemlite's kernels and ours it checks every memory access, and logs
a line that names the kernel.
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import autotuner
from triton.runtime import interpreter as stock

from vllm_cpu_testbed import inline_ptx, small_floats

Builder = stock.InterpreterBuilder

libdevice = SimpleNamespace(round=lambda x: tl.where(x < 0, tl.ceil(x - 0.5), tl.floor(x + 0.5)))
"""The one function of CUDA's library that gemlite's quantizers call."""


class OutOfBounds(Exception):
    """On a GPU this access would have met another tensor's memory, or none."""


class _Compiled:
    """Stands in for a compiled kernel, of which an SM holds two programs of four warps."""

    n_regs = 255
    metadata = SimpleNamespace(shared=0)

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getitem__(self, grid: tuple[int, int, int]) -> Callable[..., None]:
        return lambda *args, stream=None: self._function[grid](*args)


@functools.cache
def adapt() -> None:
    small_floats.install()
    _round_constants()
    inline_ptx.install()
    _count_loops_with_tensors()
    _watch_launches()
    _skip_benchmarks()
    _skip_idle_work()
    _pretend_to_compile()


def _round_constants() -> None:
    """Triton's compiler keeps six decimals of a bfloat16 constant, so a tiny one becomes 0."""
    exact = Builder.get_bf16
    Builder.get_bf16 = lambda builder, value: exact(builder, round(value, 6))


def _pretend_to_compile() -> None:
    """The int4 kernel is launched through what `warmup` returns, which would be None."""
    stock_warmup = stock.InterpretedFunction.warmup

    def warmup(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.fn.__module__.startswith("vllm_gemlite.gemm."):
            return _Compiled(function)
        return stock_warmup(function, *args, **kwargs)

    stock.InterpretedFunction.warmup = warmup


def _count_loops_with_tensors() -> None:
    patch_language = stock._patch_lang_core

    def patch_more(language: Any, scope: Any) -> None:
        patch_language(language, scope)
        plain = language.range

        def tensor_range(*args: Any, **kwargs: Any) -> Any:
            return map(stock._implicit_cvt, plain(*args, **kwargs))

        scope.set_attr(language, "range", tensor_range)

    stock._patch_lang_core = patch_more


def _watch_launches() -> None:
    extents: list[tuple[int, int]] = []
    prepare = stock.GridExecutor._init_args_hst

    def note_tensors(executor: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = prepare(executor, args, kwargs)
        extents.clear()
        if executor.fn.__module__.partition(".")[0] not in ("gemlite", "vllm_gemlite"):
            return args, kwargs  # vLLM's own kernels follow pointers that they find in tensors.
        _announce(f"{executor.fn.__module__}.{executor.fn.__name__}", os.getpid())
        given = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor)]
        storages = [tensor.untyped_storage() for tensor in given]
        extents[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
        return args, kwargs

    def checked(access: Callable[..., Any], pointers_at: int, mask_at: int) -> Callable[..., Any]:
        def check(builder: Any, *args: Any, **kwargs: Any) -> Any:
            pointers, mask = np.broadcast_arrays(args[pointers_at].data, args[mask_at].data)
            used = pointers[mask.astype(bool)]
            if extents and used.size:
                lowest, highest = int(used.min()), int(used.max())
                if not any(start <= lowest and highest < end for start, end in extents):
                    raise OutOfBounds(f"{access.__name__} reaches outside the kernel's tensors")
            return access(builder, *args, **kwargs)

        return check

    stock.GridExecutor._init_args_hst = note_tensors
    Builder.create_masked_load = checked(Builder.create_masked_load, 0, 1)
    Builder.create_masked_store = checked(Builder.create_masked_store, 0, 2)
    Builder.create_atomic_rmw = checked(Builder.create_atomic_rmw, 1, 3)


@functools.cache
def _announce(kernel: str, process: int) -> None:
    print(f"CPU testbed: process {process} is interpreting {kernel}", file=sys.stderr, flush=True)


def _skip_idle_work() -> None:
    """Half of the time would go on checks whose result is unused, and on repeated set-up."""
    builder = stock.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch_language, launch = stock._patch_lang, stock.GridExecutor.__call__
    scopes: dict[str, Any] = {}

    def patch_once(function: Any) -> Any:
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        scopes.clear()
        return launch(*args, **kwargs)

    stock._patch_lang, stock.GridExecutor.__call__ = patch_once, launch_afresh


def _skip_benchmarks() -> None:
    """Of the kernel's own candidates take the widest tile, the quickest one to interpret."""

    def estimate(_tuner: Any, *_args: Any, config: Any, **_kwargs: Any) -> list[float]:
        return [1 / (config.kwargs.get("BLOCK_SIZE_N", 1) * config.kwargs.get("BLOCK_SIZE_K", 1))]

    autotuner.Autotuner._bench = estimate
