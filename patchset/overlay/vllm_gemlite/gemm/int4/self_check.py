"""Compare a kernel with plain torch on this GPU, before it serves."""

import functools
from collections.abc import Callable

import torch

from vllm_gemlite.formats import int4
from vllm_gemlite.formats.int4 import PADDING, WHOLE_ROW, Int4Weights
from vllm_gemlite.gemm.int4.configs import Int4Problem

ROUNDS = 4
"""How many times each of two inputs is multiplied. A race shows in some runs only."""
MOST_ROWS = 131
"""A little over the tallest tile."""
_TOLERANCE = 4
"""In epsilons of the type, for outputs of usual size 1 at most. Rounding comes to about 1."""
_REFERENCE_ELEMENTS = 2**24

Multiply = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]
"""From the input and the bias to the output."""


class Disagreement(RuntimeError):
    """A kernel's result is wrong, or is not the same in every run."""


class Sample:
    """A random layer of one shape, with inputs and the right answers.

    The model's own weights would not do: they could be all alike, and hide a misplaced one.
    """

    def __init__(self, problem: Int4Problem, device: torch.device) -> None:
        # A seeded engine depends on the state of the global generator.
        self._generator = torch.Generator(device).manual_seed(0)
        self.weights = random_weights(problem, self._generator)
        self._bias = self.normal(problem.n)
        self._inputs = self.normal(2, MOST_ROWS, problem.k)

    def normal(self, *shape: int) -> torch.Tensor:
        """Random numbers in the layer's type."""
        scales = self.weights.scales
        return scales.new_empty(shape).normal_(generator=self._generator)

    def check(self, multiply: Multiply, rows: int, *, atomic_sums: bool = False) -> None:
        """Raise `Disagreement` unless `multiply` is right for so many rows, time after time.

        The inputs alternate, so that a partial sum left over from the last run is a wrong one.
        A kernel with `atomic_sums` may vary from run to run, and round more often.
        """
        inputs = [x[:rows].clone() for x in self._inputs]
        biases = None, self._bias
        outputs = [multiply(inputs[turn % 2], biases[turn % 2]) for turn in range(2 * ROUNDS)]
        eps = torch.finfo(self._bias.dtype).eps
        tolerance = _TOLERANCE * (8 if atomic_sums else 1)
        for turn, output in enumerate(outputs):
            expected = self._expected[turn % 2][:rows]
            error = ((output - expected).abs() / eps - expected.abs()).nan_to_num(torch.inf).max()
            if error > tolerance:
                raise Disagreement(f"wrong by {error:.0f} epsilons for {rows} rows")
            if not atomic_sums and not torch.equal(output, outputs[turn % 2]):
                raise Disagreement(f"not the same bits in each run for {rows} rows")

    @functools.cached_property
    def _expected(self) -> list[torch.Tensor]:
        plain, biased = reference(self._inputs, self.weights)
        return [plain, biased + self._bias]


def reference(x: torch.Tensor, weights: Int4Weights) -> torch.Tensor:
    """Dequantize, then multiply, in float32. It takes a slice at a time, to spare memory."""
    step = max(_REFERENCE_ELEMENTS // weights.k // 16, 1) * 16
    x = x.float()
    firsts = range(0, weights.n, step)
    return torch.cat([x @ int4.dequantize(weights, at, at + step).T for at in firsts], -1)


def random_weights(problem: Int4Problem, generator: torch.Generator) -> Int4Weights:
    """A layer that turns normal inputs into outputs of usual size 1 at most."""
    device = generator.device
    n, k = (size + -size % PADDING for size in (problem.n, problem.k))
    groups = 1 if problem.group == WHOLE_ROW else k // problem.group

    def words(*shape: int) -> torch.Tensor:
        empty = torch.empty(shape, dtype=torch.int32, device=device)
        return empty.random_(-(2**31), 2**31, generator=generator)

    def uniform(low: float, high: float) -> torch.Tensor:
        empty = torch.empty(groups, n, dtype=problem.dtype, device=device)
        return empty.uniform_(low, high, generator=generator)

    zeros = None
    if problem.zeros == "integer":
        zeros = words(groups, n // 8)
    elif problem.zeros == "float":
        zeros = uniform(0, 15)
    scales = uniform(0.5, 1).copysign(uniform(-1, 1)) / (9 * problem.k**0.5)
    codes = words(k // 64, n // 16, 128)
    return Int4Weights(codes, scales, zeros, problem.n, problem.k, problem.group)
