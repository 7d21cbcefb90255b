"""`torch.ops.vllm_gemlite.int4_linear`: opaque to torch.compile, and checked before it serves."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm_gemlite.formats.int4 import Int4Weights
from vllm_gemlite.gemm import batches, device
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.int4 import configs, counters, launch, self_check
from vllm_gemlite.gemm.int4.configs import BUCKETS, Int4Config, Int4Problem
from vllm_gemlite.gemm.int4.tuning import Int4Tuner

logger = logging.getLogger(f"vllm.{__name__}")


class Plan(NamedTuple):
    gpu: Gpu
    configs: list[Int4Config]
    """One for each bucket."""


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
    plans[problem] = Plan(tuner.gpu, chosen)
    return True


def linear(x: torch.Tensor, weights: Int4Weights, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weights + bias`, for an `x` of any shape whose last dimension is K."""
    output: torch.Tensor = torch.ops.vllm_gemlite.int4_linear(x, bias, *weights)
    return output


def run(x: torch.Tensor, weights: Int4Weights, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The body of the op."""
    problem = Int4Problem.of(weights)
    if x.dtype != problem.dtype:
        raise ValueError(f"The layer takes {problem.dtype}, not {x.dtype}.")
    if bias is not None:
        bias = bias.to(x.dtype).expand(problem.n).contiguous()

    def multiply(matrix: torch.Tensor) -> torch.Tensor:
        if problem not in plans:
            _prepare_untuned(problem, x.device)
        plan = plans[problem]
        if plan is None:
            product = self_check.reference(matrix, weights)
            return (product if bias is None else product + bias).to(x.dtype)
        config = plan.configs[batches.bucket_index(BUCKETS, len(matrix))]
        return launch.multiply(matrix, weights, bias, config, plan.gpu)

    most_rows = configs.most_rows(problem.n, problem.k)
    return batches.multiply_any_shape(x, problem.n, problem.k, most_rows, multiply)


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
