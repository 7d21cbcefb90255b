"""What gemlite's linear kernels and quantization methods have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear.base import MMLinearKernel

from vllm_gemlite.engine import integrity, ledger, switches
from vllm_gemlite.kernels import cards, formats, op
from vllm_gemlite.kernels.formats import Format, Operands

ANY_SHAPE = (128, 128)
"""For formats that take every shape, whose kernels vLLM chooses without knowing it."""


class Multiplier(ABC):
    format: Format

    @abstractmethod
    def operands(self, layer: torch.nn.Module) -> Operands:
        """Views of the layer's parameters, which keep the names that LoRA and reloading use."""

    @abstractmethod
    def convert(self, layer: torch.nn.Module) -> None:
        """From the checkpoint's layout to gemlite's."""

    def unused_parameters(self) -> tuple[str, ...]:
        """Those that a checkpoint may leave out."""
        return ()

    def claim(self) -> None:
        if entry := ledger.being_built():
            entry.multiplier = self

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        entry = ledger.of(layer)
        entry.multiplier = self
        integrity.check_complete(layer, entry, self.unused_parameters())
        self.convert(layer)
        operands = self.operands(layer)
        if operands.weight.numel() > formats.MAX_ELEMENTS:
            raise entry.failure("it has more weights than gemlite can address.")
        integrity.check_finite(operands._asdict(), entry)

    def apply_weights(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None, **_: Any
    ) -> torch.Tensor:
        return op.linear(x, self.operands(layer), self.format.name, bias)


class FormatKernel(Multiplier, MMLinearKernel[Any, Any]):
    """A kernel for a format that has no group size, and takes every shape."""

    def __init__(self, config: Any, layer_param_names: Sequence[str] = ()) -> None:
        super().__init__(config)
        self.format = self._format(config)
        self.claim()

    @classmethod
    def _format(cls, config: Any) -> Format:
        return cls.format

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        """The card is left to `can_implement`, whose reasons reach the line at start-up."""
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return verdict(obstacle(cls.format))

    def _get_layer_params(self, layer: torch.nn.Module, **_: Any) -> Operands:
        return self.operands(layer)


def obstacle(
    format: Format,
    dtype: torch.dtype | None = None,
    shape: tuple[int, int] = ANY_SHAPE,
    group: int = -1,
    optional: bool = True,
) -> str | None:
    """Why gemlite does not take a layer. `gemlite_formats` applies if the layer has a choice."""
    config = get_current_vllm_config_or_none()
    wanted = config.kernel_config.gemlite_formats if config and optional else None
    if wanted is not None and not switches.allow(wanted, format.name, group):
        return f"{format.name} is not among the formats enabled for gemlite"
    if envs.VLLM_BATCH_INVARIANT:
        return "gemlite's results depend on the batch, and VLLM_BATCH_INVARIANT is set"
    if dtype is None:
        model: Any = config and config.model_config
        dtype = model.dtype if model else torch.float16
    return formats.obstacle(format, cards.current(), dtype, shape, group)


def verdict(reason: str | None) -> tuple[bool, str | None]:
    """An answer for `can_implement`. The first refusal is kept for the line at start-up."""
    if reason and (entry := ledger.being_built()) and not entry.reason:
        entry.reason = reason
    return reason is None, reason
