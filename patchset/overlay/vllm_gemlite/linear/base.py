"""What gemlite's linear kernels and quantization methods have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none

from vllm_gemlite.formats import plugin_formats
from vllm_gemlite.formats.catalog import Format, Operands
from vllm_gemlite.formats.int4 import Int4Weights
from vllm_gemlite.gemm import device
from vllm_gemlite.gemm.gemlite import op, problem
from vllm_gemlite.layers import decisions, direct_reads, sealing, shape, weight_checks
from vllm_gemlite.layers.decisions import Decision, Taken

ANY_SHAPE = (128, 128)
"""For formats that take every shape, whose kernels vLLM chooses without knowing it."""

_SHARDED_FORMATS = ("sharded_state", "runai_streamer_sharded")
_Config = TypeVar("_Config")


class GemLiteLinearBase(ABC):
    format: Format

    @abstractmethod
    def operands(self, layer: torch.nn.Module) -> Operands:
        """The layer's tensors as gemlite's kernels take them.

        They are views of its parameters, which keep the names that LoRA and reloading use.
        """

    def int4_weights(self, layer: torch.nn.Module) -> Int4Weights | None:
        """The layer's tensors if the int4 kernel runs it, and otherwise None."""
        return None

    def unused_parameters(self) -> tuple[str, ...]:
        """The parameters that a checkpoint may leave out."""
        return ()

    def claim(self, layer: torch.nn.Module) -> Decision:
        """Record that this runs the layer. Raises if it cannot load."""
        decision = decisions.find(layer) or decisions.attach(layer, shape.name_of(layer))
        decision.outcome = Taken(self)
        if reads_sharded_state():
            raise decision.error(
                "a sharded state holds weights as vLLM's own kernels arrange them, which gemlite "
                "cannot read. Serve it without gemlite, or load the original checkpoint. "
                "To quantize a model once, use `python -m vllm_gemlite quantize`."
            )
        return decision

    def seal(self, layer: torch.nn.Module, layer_name: str) -> None:
        """From now on, refuse the model's own reads of the layer's weight."""
        sealing.seal(layer, layer_name, self.way_to_read(layer, layer_name))

    def way_to_read(self, layer: torch.nn.Module, layer_name: str) -> str:
        """What the user can do about a model that reads the layer's weight."""
        return sealing.OTHER_CHECKPOINT

    def apply_weights(
        self,
        layer: torch.nn.Module,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        **_: object,
    ) -> torch.Tensor:
        return op.linear(x, self.operands(layer), self.format.name, bias)


class FormatKernel(GemLiteLinearBase, Generic[_Config]):
    """For a format that has no group size and takes every shape. Mix it into vLLM's base class."""

    def __init__(self, config: _Config, layer_param_names: Sequence[str] = ()) -> None:
        self.config = config
        self.format = self._format(config)

    @classmethod
    def _format(cls, config: _Config) -> Format:
        return cls.format

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        """Always true. `can_implement` checks the GPU, and its reasons reach the record."""
        return True, None

    @classmethod
    def can_implement(cls, config: _Config) -> tuple[bool, str | None]:
        if not cls.is_for(config):
            return False, "is for other activations"
        return answer(_direct_read() or cls.refusal(config))

    @classmethod
    def is_for(cls, config: _Config) -> bool:
        """False if a sibling of this kernel is meant for such a layer."""
        return True

    @classmethod
    def refusal(cls, config: _Config) -> str | None:
        """Why this kernel does not take such a layer, or None."""
        return unsupported_reason(cls._format(config))

    def way_to_read(self, layer: torch.nn.Module, layer_name: str) -> str:
        return "Serve it without the gemlite backend: that code may know vLLM's own kernels."

    @abstractmethod
    def convert(self, layer: torch.nn.Module) -> None:
        """Change the layer's parameters from the checkpoint's layout to gemlite's."""

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        decision = self.claim(layer)
        self.seal(layer, decision.name)
        self.convert(layer)
        check_operands(self.operands(layer), decision)


def answer(refusal: str | None) -> tuple[bool, str | None]:
    """What `can_implement` returns. A refusal goes into the layer's record too."""
    if refusal:
        decisions.note_refusal(refusal)
    return refusal is None, refusal


def _direct_read() -> str | None:
    """A model that reads the weight of such a layer may know how vLLM's kernels keep it."""
    deciding = decisions.current()
    if deciding and direct_reads.is_read(deciding.layer, deciding.decision.name):
        return direct_reads.CAUSE
    return None


def reads_sharded_state() -> bool:
    """Whether the weights come from `save_sharded_state`, and not from a checkpoint."""
    config = get_current_vllm_config_or_none()
    return config is not None and config.load_config.load_format in _SHARDED_FORMATS


def tensor(layer: torch.nn.Module, name: str) -> torch.Tensor:
    """The layer's parameter or buffer of that name. Raises if there is none."""
    found = getattr(layer, name)
    assert isinstance(found, torch.Tensor), name
    return found


def check_operands(operands: Operands, decision: Decision) -> None:
    """Raise if the kernels cannot address the weights, or the checkpoint is damaged."""
    if operands.weight.numel() > problem.MAX_ELEMENTS:
        raise decision.error("it has more weights than gemlite can address.")
    weight_checks.check_finite(operands._asdict(), decision)


def unsupported_reason(
    format: Format,
    dtype: torch.dtype | None = None,
    k_and_n: tuple[int, int] = ANY_SHAPE,
    group: int = -1,
    optional: bool = True,
) -> str | None:
    """Why gemlite does not take a layer. `gemlite_formats` applies if the layer has a choice."""
    config = get_current_vllm_config_or_none()
    wanted = config.kernel_config.gemlite_formats if config and optional else None
    if wanted is not None and not plugin_formats.allow(wanted, format.name, group):
        return f"{format.name} is not among the formats enabled for gemlite"
    if envs.VLLM_BATCH_INVARIANT:
        return "gemlite's results depend on the batch, and VLLM_BATCH_INVARIANT is set"
    if dtype is None:
        stated = config.model_config.dtype if config and config.model_config else None
        dtype = stated if isinstance(stated, torch.dtype) else torch.float16
    return problem.unsupported_reason(format, device.current(), dtype, k_and_n, group)
