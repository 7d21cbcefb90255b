"""`torch.ops.vllm_gemlite.linear`: opaque to torch.compile, and ready before any graph capture."""

import bisect
import math
from collections.abc import Callable

import torch

from vllm_gemlite.kernels import cards, launch
from vllm_gemlite.kernels.formats import FORMATS, MAX_ELEMENTS, Operands, Problem
from vllm_gemlite.kernels.tiles import Tile
from vllm_gemlite.kernels.tuning import BUCKETS, Tuner

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned.

plans: dict[Problem, list[Tile]] = {}
"""The tile for each bucket."""


def prepare(
    problem: Problem, operands: Operands, tuner: Tuner, step: Callable[[], object] = lambda: None
) -> None:
    """After this, the op neither compiles nor tunes for the problem, at any batch size."""
    plan = []
    for rows in BUCKETS:
        plan.append(tuner.choose(problem, operands, rows))
        step()
    plans[problem] = plan


def linear(
    x: torch.Tensor, operands: Operands, format: str, bias: torch.Tensor | None = None
) -> torch.Tensor:
    output: torch.Tensor = torch.ops.vllm_gemlite.linear(x, *operands, format)
    return output if bias is None else output + bias


def run(x: torch.Tensor, operands: Operands, format: str) -> torch.Tensor:
    """The body of the op."""
    problem = Problem.of(FORMATS[format], x.dtype, operands)
    if x.shape[-1] != problem.inputs:
        raise ValueError(f"The layer has {problem.inputs} input features, not {x.shape[-1]}.")
    if x.numel() == 0:
        return x.new_empty(*x.shape[:-1], problem.outputs)
    matrix = x.reshape(-1, problem.inputs)
    most_rows = MAX_ELEMENTS // max(problem.inputs, problem.outputs)
    if len(matrix) <= most_rows:
        output = _multiply(matrix, operands, problem)
    else:
        parts = matrix.tensor_split(math.ceil(len(matrix) / most_rows))
        output = torch.cat([_multiply(part, operands, problem) for part in parts])
    return output.view(*x.shape[:-1], problem.outputs)


def _multiply(x: torch.Tensor, operands: Operands, problem: Problem) -> torch.Tensor:
    if problem not in plans:
        _prepare_untuned(problem, operands)
    if x.stride() != (problem.inputs, 1) or x.data_ptr() % _ALIGNMENT:
        x = x.new_empty(x.shape).copy_(x)
    bucket = min(bisect.bisect_left(BUCKETS, len(x)), len(BUCKETS) - 1)
    return launch.multiply(x, operands, problem, plans[problem][bucket])


def _prepare_untuned(problem: Problem, operands: Operands) -> None:
    """For a layer that runs while the model still loads, or outside an engine."""
    if (card := cards.current()) is None:
        raise RuntimeError("gemlite needs an NVIDIA GPU.")
    if operands.weight.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"Run gemlite's {problem.name} layer once before capturing it.")
    prepare(problem, operands, Tuner(card))


def _real(x: torch.Tensor, *rest: object) -> torch.Tensor:
    *operands, format = rest
    return run(x, Operands(*operands), str(format))  # type: ignore[arg-type]


def _fake(x: torch.Tensor, weight: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[1])


# `torch.library.custom_op` would add its own checks to every eager call.
_library = torch.library.Library("vllm_gemlite", "DEF")
_library.define(
    "linear(Tensor x, Tensor weight, Tensor scales, Tensor? zeros, Tensor? weight_scale, "
    "Tensor? input_scale, str format) -> Tensor"
)
_library.impl("linear", _real, "CompositeExplicitAutograd")
torch.library.register_fake("vllm_gemlite::linear", _fake, lib=_library)
