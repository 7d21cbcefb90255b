"""The pairs of weight and activation types that gemlite multiplies, and the tensors of a layer."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

from vllm_gemlite.kernels.cards import Card

BLOCK = 128
"""The side of a square of weights that shares one scale, in `fp8_block`."""
MIN_CAPABILITY = 80
MAX_ELEMENTS = 2**31 - 1
"""The kernels' offsets are 32-bit."""


class Scaling(IntEnum):
    """gemlite's `channel_scale_mode`: what is scaled apart from the weights' groups."""

    NONE = 0
    COLUMNS = 1
    ROWS = 2
    ROWS_AND_COLUMNS = 3
    ACTIVATION_GROUPS = 4
    BLOCKS = 5


@dataclass(frozen=True)
class Format:
    weights: str
    activations: str
    bits: int
    scaling: Scaling

    @property
    def name(self) -> str:
        return f"{self.weights}.{self.activations}"

    @property
    def packed_integers(self) -> bool:
        return self.weights.startswith("uint")

    @property
    def microscaled_group(self) -> int | None:
        return {"mxfp4": 32, "mxfp8": 32, "nvfp4": 16}.get(self.weights)

    @property
    def per_word(self) -> int:
        """How many weights one element of the weight tensor holds."""
        return (32 if self.packed_integers else 8) // self.bits

    def min_capability(self, dtype: torch.dtype) -> int:
        """Triton has FP8 from sm_89. NVFP4's scales are FP8, and so is the way from FP4 to fp16."""
        through_fp8 = self.name == "mxfp4.a16" and dtype == torch.float16
        return 89 if "fp8" in self.name or "nvfp4" in self.name or through_fp8 else MIN_CAPABILITY


FORMATS = {
    each.name: each
    for each in (
        *(Format(f"uint{bits}", "a16", bits, Scaling.NONE) for bits in (1, 2, 4, 8)),
        Format("int8", "a16", 8, Scaling.COLUMNS),
        Format("int8", "int8", 8, Scaling.ROWS_AND_COLUMNS),
        Format("fp8", "a16", 8, Scaling.COLUMNS),
        Format("fp8", "fp8", 8, Scaling.ROWS_AND_COLUMNS),
        Format("fp8", "fp8_static", 8, Scaling.ROWS_AND_COLUMNS),
        Format("fp8_block", "fp8_block", 8, Scaling.BLOCKS),
        Format("mxfp8", "mxfp8", 8, Scaling.ACTIVATION_GROUPS),
        Format("mxfp4", "a16", 4, Scaling.NONE),
        Format("mxfp4", "fp8", 4, Scaling.ROWS),
        Format("mxfp4", "mxfp4", 4, Scaling.ACTIVATION_GROUPS),
        Format("nvfp4", "a16", 4, Scaling.NONE),
        Format("nvfp4", "nvfp4", 4, Scaling.ACTIVATION_GROUPS),
    )
}


class Operands(NamedTuple):
    """The tensors of a layer with K inputs and N outputs."""

    weight: torch.Tensor
    """K / per_word by N, with the first weight in the lowest bits."""
    scales: torch.Tensor
    """Groups by N; 1 by N in float32; blocks by blocks; or, if microscaled, N by groups."""
    zeros: torch.Tensor | None = None
    """For packed integers: shaped as the scales, or one int32 for all."""
    weight_scale: torch.Tensor | None = None
    """NVFP4's factor for the whole tensor."""
    input_scale: torch.Tensor | None = None
    """What a quantized activation is multiplied by, if that was calibrated."""


class Problem(NamedTuple):
    """All that tells one compiled kernel from another, apart from the tile."""

    format: Format
    dtype: torch.dtype
    inputs: int
    outputs: int
    group: int
    one_zero: bool = False

    @classmethod
    def of(cls, format: Format, dtype: torch.dtype, operands: Operands) -> "Problem":
        words, outputs = operands.weight.shape
        inputs = words * format.per_word
        groups = len(operands.scales) if format.packed_integers else 1
        one_zero = operands.zeros is not None and operands.zeros.dim() == 0
        group = format.microscaled_group or inputs // groups
        return cls(format, dtype, inputs, outputs, group, one_zero)

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        shape = f"k{self.inputs}-n{self.outputs}-g{self.group}"
        return f"{self.format.name}-{dtype}-{shape}{'-symmetric' * self.one_zero}"


def obstacle(
    format: Format, card: Card | None, dtype: torch.dtype, shape: tuple[int, int], group: int = -1
) -> str | None:
    """Why gemlite cannot run a layer of this many inputs and outputs. A group of -1 is a row."""
    inputs, outputs = shape
    if card is None:
        return "gemlite needs an NVIDIA GPU"
    if card.capability < (needed := format.min_capability(dtype)):
        only = " in float16" if format.min_capability(torch.bfloat16) < needed else ""
        return (
            f"gemlite needs compute capability {needed / 10} for {format.name}{only}, "
            f"and the {card.name} has {card.capability / 10}"
        )
    if dtype not in (torch.float16, torch.bfloat16):
        return f"gemlite needs float16 or bfloat16 activations, not {dtype}"
    if inputs % (unit := format.microscaled_group or format.per_word):
        return f"{format.weights} needs a multiple of {unit} input features, not {inputs}"
    if group != -1 and (group < 1 or inputs % group):
        return f"gemlite needs a group size that divides the {inputs} input features, not {group}"
    if inputs // format.per_word * outputs > MAX_ELEMENTS:
        return f"gemlite cannot address {inputs} by {outputs} weights"
    return None
