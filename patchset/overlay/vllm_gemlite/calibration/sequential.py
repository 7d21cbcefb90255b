"""Quantize each matrix as the model's forward pass reaches it.

So a matrix is fitted to the inputs that the quantized ones before it really give.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from vllm_gemlite.calibration import products
from vllm_gemlite.calibration.streaming import Read, StreamedModel
from vllm_gemlite.formats import feedback
from vllm_gemlite.formats.integer_zeros import PackedIntegers

ROWS, LENGTH = 64, 256
"""How much of the text is used: the rows, and the tokens of each."""
_SIGNATURE = 8


class Wanted(NamedTuple):
    """A matrix to be quantized."""

    name: str
    source: str
    """The checkpoint's tensor that holds it."""
    select: Callable[[torch.Tensor], torch.Tensor]
    """Takes it out of that tensor, as outputs by inputs."""
    group: int


class Fitting:
    """An observer of products. It hands each result to `keep`, and holds none."""

    def __init__(
        self,
        model: StreamedModel,
        read: Read,
        wanted: Iterable[Wanted],
        dtype: torch.dtype,
        keep: Callable[[str, PackedIntegers], object],
    ) -> None:
        self.model, self.dtype, self.keep = model, dtype, keep
        self.read = functools.cache(read)
        self.waiting: dict[str, list[Wanted]] = defaultdict(list)
        for matrix in wanted:
            self.waiting[matrix.source].append(matrix)
        self.by_start: dict[tuple[float, ...], list[Wanted]] = defaultdict(list)
        self.last: tuple[torch.Tensor, feedback.Hessian] | None = None

    def run(self, rows: torch.Tensor) -> None:
        """A matrix that the text never reaches is not handed over."""

        def forget_block() -> None:
            self.read.cache_clear()
            self.by_start.clear()
            self.last = None

        products.observe(self.model, self.read, rows, self.observe, forget_block)

    def observe(self, inputs: torch.Tensor, weight: torch.Tensor) -> None:
        parts = list(self.find_in(weight)) if len(inputs) else []
        for group in {matrix.group for matrix, _ in parts}:
            self.fit(inputs, weight, [part for part in parts if part[0].group == group])

    def fit(
        self, inputs: torch.Tensor, weight: torch.Tensor, parts: list[tuple[Wanted, slice]]
    ) -> None:
        result = feedback.quantize(weight, self.hessian_of(inputs, parts[0][0].group), self.dtype)
        for matrix, rows in parts:
            part = feedback.Symmetric(result.levels[rows], result.scales[rows])
            weight[rows] = part.values()
            self.keep(matrix.name, part.packed())

    def find_in(self, weight: torch.Tensor) -> Iterator[tuple[Wanted, slice]]:
        """The wanted matrices among the rows of this one.

        Transformers renames, stacks and fuses what it loads, so they are known by their values.
        """
        for source in self.model.sources_of(weight):
            for matrix in self.waiting.pop(source, []):
                start = matrix.select(self.read(source))[0, :_SIGNATURE]
                self.by_start[tuple(start.tolist())].append(matrix)
        row, starts = 0, weight[:, :_SIGNATURE].tolist() if self.by_start else []
        while row < len(starts):
            candidates, height = self.by_start.get(tuple(starts[row]), []), 1
            for matrix in candidates:
                values = matrix.select(self.read(matrix.source))
                if torch.equal(weight[row : row + len(values)], values.to(weight)):
                    candidates.remove(matrix)
                    height = len(values)
                    yield matrix, slice(row, row + height)
                    break
            row += height

    def hessian_of(self, inputs: torch.Tensor, group: int) -> feedback.Hessian:
        """Q, K and V share their inputs, and so do gate and up."""
        if (
            self.last is None
            or self.last[1].group != group
            or not torch.equal(self.last[0], inputs)
        ):
            self.last = None
            self.last = inputs, feedback.Hessian(inputs, group)
        return self.last[1]
