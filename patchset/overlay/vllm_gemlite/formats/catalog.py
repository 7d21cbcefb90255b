"""The pairs of weight and activation types that gemlite multiplies, and the tensors of a layer."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

BLOCK = 128
"""The side of a square of weights that shares one scale, in `fp8_block`."""
MIN_CAPABILITY = 80
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP4_MAX = 6.0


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
        """The least compute capability that runs this format with activations of `dtype`.

        Triton has FP8 from sm_89. NVFP4's scales are FP8, and so is the way from FP4 to fp16.
        """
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
    """The tensors of a layer with K inputs and N outputs, in gemlite's layout."""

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

    def to(self, device: torch.device) -> "Operands":
        return Operands._make(each if each is None else each.to(device) for each in self)
