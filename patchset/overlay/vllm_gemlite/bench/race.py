"""Check and time kernels on the same random matrices. Only torch and Triton."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vllm_gemlite.bench.shapes import Scheme, Shape
from vllm_gemlite.gemm import device, timing

PREFILL_ROWS = 2048
BATCHES = (1, 4, 16, 64, 256, PREFILL_ROWS)
_TOLERANCE = 0.03
"""Of the error's norm against the output's. A kernel that is set up wrongly is off by about 1."""


@dataclass
class Matrix:
    scheme: Scheme
    codes: torch.Tensor
    """Outputs by inputs."""
    scales: torch.Tensor
    """Outputs by groups, as are the zero points."""
    zeros: torch.Tensor

    @classmethod
    def random(cls, shape: Shape, scheme: Scheme, where: torch.device) -> "Matrix":
        levels, group = 2**scheme.bits, shape.k if scheme.group == -1 else scheme.group
        if shape.k % group:
            raise ValueError(f"groups of {group} do not divide its {shape.k} inputs")
        codes = torch.randint(levels, (shape.n, shape.k), dtype=torch.uint8, device=where)
        scales = 0.5 + torch.rand(shape.n, shape.k // group, device=where)
        zeros = torch.full_like(scales, levels // 2, dtype=torch.uint8)
        if not scheme.symmetric:
            zeros.random_(levels)
        return cls(scheme, codes, (scales * 3 / (levels * shape.k**0.5)).to(scheme.dtype), zeros)

    def dequantized(self) -> torch.Tensor:
        """Outputs by inputs, in float32."""
        groups = self.codes.view(*self.scales.shape, -1).float()
        return ((groups - self.zeros[..., None]) * self.scales[..., None]).flatten(1)

    def inputs(self, rows: int) -> torch.Tensor:
        return self.scales.new_empty(rows, self.codes.shape[1]).normal_()

    @property
    def packed_bytes(self) -> int:
        """The least that a kernel must read of it."""
        zeros = 0 if self.scheme.symmetric else self.zeros.numel()
        return (self.codes.numel() + zeros) * self.scheme.bits // 8 + self.scales.nbytes


Layer = Callable[[torch.Tensor], torch.Tensor]
Contender = Callable[[Matrix], Layer]
"""Sets a kernel up for a matrix, with its own copy of the weights."""


@dataclass
class Timing:
    kernel: str
    shape: str
    """`KxN`."""
    rows: int
    microseconds: float
    gigabytes_per_second: float
    """The packed weights, the input and the output, over the time."""


class Checked(NamedTuple):
    """A contender's result for a shape. It has no timings if it is left out, or not to be timed."""

    kernel: str
    shape: Shape
    timings: list[Timing]
    left_out: str | None = None


def run(
    contenders: Mapping[str, Contender],
    shapes: Sequence[Shape],
    scheme: Scheme,
    where: torch.device,
    batches: Sequence[int] = BATCHES,
    timed: bool = True,
) -> Iterator[Checked]:
    """Each contender on each shape. One that fails, or is wrong, is left out with the reason."""
    for shape in shapes:
        matrix = None
        for name, build in contenders.items():
            try:
                matrix = matrix or Matrix.random(shape, scheme, where)
                layer = build(matrix)
                _check(layer, matrix, batches)
                timings = _time(name, layer, build, matrix, batches) if timed else []
            except Exception as error:
                yield Checked(name, shape, [], " ".join(str(error).split())[:300] or repr(error))
            else:
                yield Checked(name, shape, timings)


def _check(layer: Layer, matrix: Matrix, batches: Sequence[int]) -> None:
    """A kernel that is set up wrongly could be quick for the wrong reason."""
    weight = matrix.dequantized()
    for rows in batches:
        x = matrix.inputs(rows)
        expected = x.float() @ weight.T
        error = (layer(x) - expected).norm() / expected.norm()
        if not error < _TOLERANCE:
            raise RuntimeError(f"wrong by {error:.0%} for {rows} rows")


def _time(
    name: str, layer: Layer, build: Contender, matrix: Matrix, batches: Sequence[int]
) -> list[Timing]:
    count = timing.copies_needed(matrix.packed_bytes, device.require())
    copies = [layer, *(build(matrix) for _ in range(count - 1))]
    n, k = matrix.codes.shape
    timings = []
    for rows in batches:
        x = matrix.inputs(rows)
        seconds = timing.time_with_cuda_graph(functools.partial(_call, x), copies, milliseconds=20)
        moved = matrix.packed_bytes + x.itemsize * rows * (k + n)
        timings.append(Timing(name, f"{k}x{n}", rows, seconds * 1e6, moved / seconds / 1e9))
    return timings


def _call(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    return layer(x)
