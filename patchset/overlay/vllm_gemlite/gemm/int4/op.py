"""`torch.ops.vllm_gemlite.int4_linear`: opaque to torch.compile, and checked before it serves."""

import logging
from collections.abc import Callable

import torch

from vllm_gemlite.formats.int4 import Int4Weights
from vllm_gemlite.gemm import batches, device
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.int4 import configs, counters, self_check
from vllm_gemlite.gemm.int4.configs import BUCKETS, Int4Config, Int4Problem
from vllm_gemlite.gemm.int4.launch import Launch
from vllm_gemlite.gemm.int4.tuning import Int4Tuner

logger = logging.getLogger(f"vllm.{__name__}")

_MOST_LAUNCHES = 1024
"""How many a plan keeps. Prefill brings batches of every size."""


class Plan:
    """How the layers of one problem are run."""

    def __init__(self, problem: Int4Problem, gpu: Gpu, by_bucket: list[Int4Config]) -> None:
        self.problem, self.gpu, self.configs = problem, gpu, by_bucket
        self._launches: dict[tuple[int, torch.device], Launch] = {}

    def launch_for(self, rows: int, where: torch.device) -> Launch:
        launch = self._launches.get((rows, where))
        if launch is None:
            if len(self._launches) >= _MOST_LAUNCHES:
                self._launches.clear()
            config = self.configs[batches.bucket_index(BUCKETS, rows)]
            launch = Launch(self.problem, rows, config, self.gpu, where)
            self._launches[rows, where] = launch
        return launch


plans: dict[Int4Problem, Plan | None] = {}
"""None where the kernel failed its check."""


def prepare(
    problem: Int4Problem,
    where: torch.device,
    tuner: Int4Tuner,
    step: Callable[[], object] = lambda: None,
) -> bool:
    """Compile and check all that the op can launch for the problem. False if the kernel fails."""
    sample, chosen = self_check.Sample(problem, where), []
    for rows in BUCKETS:
        config = tuner.choose(sample, rows)
        if config is None:
            plans[problem] = None
            return False
        chosen.append(config)
        step()
    plans[problem] = Plan(problem, tuner.gpu, chosen)
    return True


def linear(x: torch.Tensor, weights: Int4Weights, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weights + bias`, for an `x` of any shape whose last dimension is K."""
    output: torch.Tensor = _op(x, bias, *weights)
    return output


def run(x: torch.Tensor, weights: Int4Weights, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The body of the op."""
    problem = Int4Problem.of(weights)
    dtype, n, k, _, _ = problem
    if x.dtype != dtype:
        raise ValueError(f"The layer takes {dtype}, not {x.dtype}.")
    if bias is not None:
        bias = _as_vector(bias, problem)

    def multiply(matrix: torch.Tensor) -> torch.Tensor:
        if problem not in plans:
            _prepare_untuned(problem, x.device)
        plan = plans[problem]
        if plan is None:
            product = self_check.reference(matrix, weights)
            return (product if bias is None else product + bias).to(x.dtype)
        return plan.launch_for(matrix.shape[0], x.device)(matrix, weights, bias)

    return batches.multiply_any_shape(x, n, k, configs.most_rows(n, k), multiply)


def _as_vector(bias: torch.Tensor, problem: Int4Problem) -> torch.Tensor:
    if bias.dtype == problem.dtype and bias.shape == (problem.n,) and bias.is_contiguous():
        return bias
    return bias.to(problem.dtype).expand(problem.n).contiguous()


def _prepare_untuned(problem: Int4Problem, where: torch.device) -> None:
    """For a layer that runs while the model still loads, or outside an engine."""
    if counters.is_capturing(where):
        raise RuntimeError(f"Run the int4 layer {problem.name} once before capturing it.")
    tuner = Int4Tuner(device.require())
    if not prepare(problem, where, tuner):
        logger.warning("The int4 kernel failed its check, so torch stands in: %s", tuner.faults[0])


def _real(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    words: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    n: int,
    k: int,
    group: int,
) -> torch.Tensor:
    return run(x, Int4Weights(words, scales, zeros, n, k, group), bias)


def _fake(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    words: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    n: int,
    k: int,
    group: int,
) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], n)


# `torch.library.custom_op` would add its own checks to every eager call.
_library = torch.library.Library("vllm_gemlite", "FRAGMENT")
_library.define(
    "int4_linear(Tensor x, Tensor? bias, Tensor words, Tensor scales, Tensor? zeros, "
    "SymInt n, SymInt k, SymInt group) -> Tensor"
)
_library.impl("int4_linear", _real, "CompositeExplicitAutograd")
torch.library.register_fake("vllm_gemlite::int4_linear", _fake, lib=_library)
_op = torch.ops.vllm_gemlite.int4_linear.default
