"""Layers whose tensors we write ourselves, and which may therefore go to the int4 kernel."""

from abc import abstractmethod

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.utils import replace_parameter

from vllm_gemlite.formats import int4
from vllm_gemlite.formats.catalog import Operands
from vllm_gemlite.formats.int4 import Int4Weights
from vllm_gemlite.gemm.int4 import op as int4_op
from vllm_gemlite.gemm.int4.configs import Int4Problem
from vllm_gemlite.linear.base import GemLiteLinearBase, check_operands, tensor

_ZERO_POINT = "gemlite_zero_point"


class RepackingBase(GemLiteLinearBase):
    parameter_names: tuple[str, ...]
    """Where the layer keeps each of its operands, in their order."""
    zeros_kind: int4.Zeros

    _stored: tuple[str | None, ...] = ()
    """The names that are in use. Empty until the first load, which settles the kernel for good."""
    _int4: Int4Problem | None = None

    @abstractmethod
    def read(self, layer: torch.nn.Module) -> Operands:
        """The checkpoint's tensors in gemlite's layout. They may share the layer's memory."""

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        decision, operands = self.claim(layer), self.read(layer)
        check_operands(operands, decision)
        self.seal(layer, decision.name)
        if self._stored:
            wants_int4 = self._int4 is not None
        else:
            wants_int4 = self.format.name == "uint4.a16" and _int4_is_enabled()
        if wants_int4 and int4.can_hold(operands):
            weights = int4.repack(operands, self.zeros_kind)
            self._int4 = Int4Problem.of(weights)
            self._store(layer, Operands(weights.words, weights.scales, weights.zeros))
        elif self._int4 is None:
            self._store(layer, operands)
        else:
            raise decision.error(
                "its new scales are too large for the int4 kernel. "
                "Start with --gemlite-kernels gemlite."
            )

    def switch_to_gemlite(self, layer: torch.nn.Module) -> None:
        """Take the layer from the int4 kernel. No graph may have been compiled or captured yet."""
        weights = self.int4_weights(layer)
        if weights is not None:
            self._store(layer, int4.unrepack(weights))
            self._int4 = None

    def int4_weights(self, layer: torch.nn.Module) -> Int4Weights | None:
        if self._int4 is None:
            return None
        words, scales, zeros, *_ = self._tensors(layer)
        return Int4Weights(words, scales, zeros, self._int4.n, self._int4.k, self._int4.group)

    def operands(self, layer: torch.nn.Module) -> Operands:
        """As in the base class, but copies if the int4 kernel runs the layer."""
        weights = self.int4_weights(layer)
        return self._tensors(layer) if weights is None else int4.unrepack(weights)

    def apply_weights(
        self,
        layer: torch.nn.Module,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        **_: object,
    ) -> torch.Tensor:
        weights = self.int4_weights(layer)
        if weights is None:
            return super().apply_weights(layer, x, bias)
        return int4_op.linear(x, weights, bias)

    def _tensors(self, layer: torch.nn.Module) -> Operands:
        weight, scales, *rest = self._stored
        assert weight is not None, "The weights have not been processed."
        assert scales is not None
        others = [None if name is None else tensor(layer, name) for name in rest]
        return Operands(tensor(layer, weight), tensor(layer, scales), *others)

    def _store(self, layer: torch.nn.Module, operands: Operands) -> None:
        stored: list[str | None] = []
        for name, value in zip(self.parameter_names, operands, strict=False):
            if value is None:
                stored.append(None)
            elif value is operands.zeros and value.dim() == 0:
                _store_zero_point(layer, value)
                stored.append(_ZERO_POINT)
            else:
                replace_parameter(layer, name, value)
                stored.append(name)
        self._stored = tuple(stored)


def one_zero_point(value: int, beside: torch.Tensor) -> torch.Tensor:
    """The zero point of a symmetric layer, as an operand."""
    return torch.tensor(value, dtype=torch.int32, device=beside.device)


def _store_zero_point(layer: torch.nn.Module, zero: torch.Tensor) -> None:
    """A buffer follows the layer between devices. On a reload it stays where graphs expect it."""
    held = dict(layer.named_buffers(recurse=False)).get(_ZERO_POINT)
    if held is None or held.is_meta:
        layer.register_buffer(_ZERO_POINT, zero, persistent=False)
    else:
        held.copy_(zero)


def _int4_is_enabled() -> bool:
    config = get_current_vllm_config_or_none()
    return config is None or config.kernel_config.gemlite_kernels == "auto"
