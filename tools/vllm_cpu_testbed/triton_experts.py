"""Let vLLM's Triton kernel for integer experts run in the interpreter.

The kernel is the real one. Three small CUDA ops around it are written here in torch.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

from vllm_cpu_testbed.import_hooks import around_import

if TYPE_CHECKING:
    from torch import Tensor


@functools.cache
def install() -> None:
    around_import("vllm.model_executor.layers.fused_moe.oracle.int_wna16", _choosing_triton)


@contextmanager
def _choosing_triton(oracle: ModuleType) -> Iterator[None]:
    yield
    plain = oracle.TritonWNA16Experts.__init__

    def init(*args: object, **kwargs: object) -> None:
        _prepare()
        plain(*args, **kwargs)

    vars(oracle)["_get_priority_backends"] = lambda: [oracle.WNA16MoEBackend.TRITON]
    oracle.TritonWNA16Experts._supports_current_device = staticmethod(lambda: True)
    oracle.TritonWNA16Experts.__init__ = init


@functools.cache
def _prepare() -> object:
    """Returns the library, which must be kept."""
    import torch
    import triton
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.model_executor.layers.fused_moe.experts import triton_moe
    from vllm.triton_utils import HAS_TRITON

    from vllm_cpu_testbed import interpreter

    interpreter.adapt()
    if not HAS_TRITON:  # vLLM has defined its kernels with a placeholder for Triton.
        for module in fused_moe, triton_moe:
            vars(module).update(triton=triton, tl=triton.language)
        for name in "write_zeros_to_output", "fused_moe_kernel_gptq_awq":
            kernel = vars(fused_moe)[name]
            kernel.__annotations__ = dict.fromkeys(kernel.__annotations__, "tl.constexpr")
            vars(fused_moe)[name] = triton.jit(kernel)
    vars(_custom_ops).update(moe_align_block_size=align, moe_sum=_sum)
    library = torch.library.Library("_C", "FRAGMENT")
    library.define(
        "swigluoai_and_mul(Tensor! out, Tensor input, float alpha=1.702, float limit=7.0) -> ()"
    )
    library.impl("swigluoai_and_mul", swiglu_oai, "CPU")
    return library


def align(
    topk_ids: Tensor,
    experts: int,
    block: int,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    total: Tensor,
    expert_map: Tensor | None = None,
    scatter: Tensor | None = None,
) -> None:
    """Sort the routes by expert, and pad each expert's to whole blocks."""
    assert expert_map is None
    assert scatter is None
    sorted_ids.fill_(topk_ids.numel())
    expert_ids.fill_(-1)
    used = 0
    for expert in range(experts):
        routes = (topk_ids.flatten() == expert).nonzero()[:, 0]
        blocks = -(-len(routes) // block)
        sorted_ids[used * block : used * block + len(routes)] = routes
        expert_ids[used : used + blocks] = expert
        used += blocks
    total.fill_(used * block)


def _sum(routes: Tensor, output: Tensor) -> None:
    output.copy_(routes.float().sum(1))


def swiglu_oai(output: Tensor, x: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    gate, up = x[..., ::2].float().clamp(max=limit), x[..., 1::2].float().clamp(-limit, limit)
    output.copy_((up + 1) * gate * (gate * alpha).sigmoid())
