"""The kernels of vLLM that a preset's experts may get: those known to serve them rightly.

A kernel belongs here once tests/engine/test_cuda_choices.py runs it. vLLM's selectors import this
module, so it imports no more of vLLM than its types.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    Limit = Callable[[FusedMoEConfig], str | None]

_MARLIN_TILE = 64


def _marlin_integers(moe: FusedMoEConfig) -> str | None:
    # vLLM pads a narrower share as two halves, one for gate and one for up.
    in_halves = moe.is_act_and_mul and moe.activation.value != "swigluoai"
    if moe.intermediate_size_per_partition % _MARLIN_TILE and not in_halves:
        return f"Marlin needs a width that {_MARLIN_TILE} divides for such experts"
    return None


def _marlin_mxfp4(moe: FusedMoEConfig) -> str | None:
    if moe.in_dtype != torch.bfloat16:
        return "Marlin has MXFP4 only for bfloat16"
    return None


def _triton_integers(moe: FusedMoEConfig) -> str | None:
    if moe.is_lora_enabled:
        return "Triton's kernel for integers would ignore LoRA adapters"
    return None


def _no_limit(moe: FusedMoEConfig) -> None:
    return None


_INTEGERS: dict[str, Limit] = {
    "MarlinExperts": _marlin_integers,
    "TritonWNA16Experts": _triton_integers,
}
KERNELS: dict[str, dict[str, Limit]] = {
    "uint4.a16": _INTEGERS,
    "uint8.a16": _INTEGERS,
    "mxfp4.a16": {"MarlinExperts": _marlin_mxfp4},
    "int8.a16": {"TritonExperts": _no_limit},
    "int8.int8": {"TritonExperts": _no_limit},
    "fp8.fp8": {"TritonExperts": _no_limit},
    "fp8_block.fp8_block": {"TritonExperts": _no_limit},
}
"""For each format: its kernels, and what each must not be given although vLLM would."""


@dataclass
class Selection:
    format: str
    moe: FusedMoEConfig
    refusals: list[str] = field(default_factory=list)
    """Why known kernels were passed over."""


_selection: ContextVar[Selection | None] = ContextVar("selection", default=None)


@contextmanager
def selecting(format: str, moe: FusedMoEConfig) -> Iterator[Selection]:
    """Within, vLLM goes through its kernels in its usual order, and finds only these."""
    selection = Selection(format, moe)
    token = _selection.set(selection)
    try:
        yield selection
    finally:
        _selection.reset(token)


def refusal_under_preset(kernel: type) -> str | None:
    """Why vLLM must pass over a kernel that it has found fit. None unless a preset is choosing."""
    selection = _selection.get()
    if selection is None:
        return None
    # A batched kernel differs only in how the tokens are laid out.
    limit = KERNELS[selection.format].get(kernel.__name__.removeprefix("Batched"))
    if limit is None:
        return f"it is not known to serve {selection.format} experts rightly"
    cause = limit(selection.moe)
    if cause:
        selection.refusals.append(cause)
    return cause
