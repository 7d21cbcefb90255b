"""`torch.ops.vllm_gemlite.linear`: opaque to torch.compile, and ready before any graph capture."""

from collections.abc import Callable

import torch

from vllm_gemlite.formats.catalog import FORMATS, Operands
from vllm_gemlite.gemm import batches, device
from vllm_gemlite.gemm.gemlite import launch
from vllm_gemlite.gemm.gemlite.configs import LaunchConfig
from vllm_gemlite.gemm.gemlite.problem import DTYPES, MAX_ELEMENTS, Problem
from vllm_gemlite.gemm.gemlite.tuning import BUCKETS, Tuner

plans: dict[Problem, list[LaunchConfig]] = {}
"""The config for each bucket."""


def prepare(
    problem: Problem, operands: Operands, tuner: Tuner, step: Callable[[], object] = lambda: None
) -> None:
    """Tune and compile all that the op can launch for the problem, at any batch size."""
    plan = []
    for rows in BUCKETS:
        plan.append(tuner.choose(problem, operands, rows))
        step()
    plans[problem] = plan


def linear(
    x: torch.Tensor, operands: Operands, format: str, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`x @ weights + bias`, for an `x` of any shape whose last dimension is K."""
    output: torch.Tensor = torch.ops.vllm_gemlite.linear(x, *operands, format)
    return output if bias is None else output + bias


def run(x: torch.Tensor, operands: Operands, format: str) -> torch.Tensor:
    """The body of the op."""
    # Only packed integers keep their scales in the type of the activations.
    takes = (operands.scales.dtype,) if FORMATS[format].packed_integers else DTYPES
    if x.dtype not in takes:
        raise ValueError(f"The layer takes {' or '.join(map(str, takes))}, not {x.dtype}.")
    problem = Problem.of(FORMATS[format], x.dtype, operands)

    def multiply(matrix: torch.Tensor) -> torch.Tensor:
        if problem not in plans:
            _prepare_untuned(problem, operands)
        config = plans[problem][batches.bucket_index(BUCKETS, len(matrix))]
        return launch.multiply(matrix, operands, problem, config)

    most_rows = MAX_ELEMENTS // max(problem.k, problem.n)
    return batches.multiply_any_shape(x, problem.n, problem.k, most_rows, multiply)


def _prepare_untuned(problem: Problem, operands: Operands) -> None:
    """For a layer that runs while the model still loads, or outside an engine."""
    if operands.weight.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"Run gemlite's {problem.name} layer once before capturing it.")
    prepare(problem, operands, Tuner(device.require()))


def _real(x: torch.Tensor, *rest: object) -> torch.Tensor:
    *operands, format = rest
    return run(x, Operands(*operands), str(format))  # type: ignore[arg-type]


def _fake(x: torch.Tensor, weight: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[1])


# `torch.library.custom_op` would add its own checks to every eager call.
_library = torch.library.Library("vllm_gemlite", "FRAGMENT")
_library.define(
    "linear(Tensor x, Tensor weight, Tensor scales, Tensor? zeros, Tensor? weight_scale, "
    "Tensor? input_scale, str format) -> Tensor"
)
_library.impl("linear", _real, "CompositeExplicitAutograd")
torch.library.register_fake("vllm_gemlite::linear", _fake, lib=_library)
