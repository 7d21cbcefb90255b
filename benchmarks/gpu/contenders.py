"""The kernels that can race with no vLLM, each set up its own way for symmetric 4-bit weights."""

import functools
import importlib
from collections.abc import Callable

import torch

from vllm_gemlite.bench.race import Layer, Matrix
from vllm_gemlite.formats import int4, packing
from vllm_gemlite.formats.catalog import FORMATS, Operands
from vllm_gemlite.gemm import batches
from vllm_gemlite.gemm.gemlite import api, launch, op, tuning
from vllm_gemlite.gemm.gemlite.problem import Problem
from vllm_gemlite.gemm.int4 import op as int4_op
from vllm_gemlite.gemm.int4.configs import Int4Problem
from vllm_gemlite.gemm.int4.tuning import Int4Tuner

_FORMAT = FORMATS["uint4.a16"]


def int4_kernel(matrix: Matrix, tuner: Int4Tuner) -> Layer:
    weights = int4.repack(_operands(matrix), "symmetric")
    problem = Int4Problem.of(weights)
    if problem not in int4_op.plans:
        int4_op.prepare(problem, matrix.codes.device, tuner)
    if int4_op.plans[problem] is None:
        raise RuntimeError(f"it fails its own check: {tuner.faults[-1]}")
    return lambda x: int4_op.linear(x, weights)


def patched_gemlite(matrix: Matrix, tuner: tuning.Tuner) -> Layer:
    """As `--gemlite-kernels gemlite` runs it."""
    operands = _operands(matrix)
    problem = Problem.of(_FORMAT, matrix.scheme.dtype, operands)
    if problem not in op.plans:
        op.prepare(problem, operands, tuner)
    return lambda x: op.linear(x, operands, _FORMAT.name)


def released_gemlite(matrix: Matrix) -> Layer:
    """As its users get it: its own layout, choice of kernel, table and autotuner."""
    gemlite = importlib.import_module("gemlite")
    kind, (n, k) = gemlite.dtypes.TORCH_TO_DTYPE[matrix.scheme.dtype], matrix.codes.shape
    layer = gemlite.GemLiteLinear(4, matrix.scheme.group, k, n, kind, kind)
    layer.pack(matrix.codes, matrix.scales.clone(), int4.SYMMETRIC_ZERO)
    forward: Layer = layer.forward
    return forward


def released_with_our_configs(matrix: Matrix, tuner: tuning.Tuner) -> Layer:
    """Against `patched_gemlite`, this shows what our fixes alone cost."""
    patched_gemlite(matrix, tuner)
    kernels, operands = (
        importlib.import_module("gemlite").core.GEMLITE_TRITON_MAPPING,
        _operands(matrix),
    )
    problem = Problem.of(_FORMAT, matrix.scheme.dtype, operands)

    def layer(x: torch.Tensor) -> torch.Tensor:
        config = op.plans[problem][batches.bucket_index(tuning.BUCKETS, len(x))]
        forward: Callable[..., torch.Tensor] = kernels[config.kernel].forward
        autotuner = kernels[config.kernel].kernel[0]
        with api.fixed_config(autotuner, launch.triton_config(problem, config)):
            return forward(x, *operands[:3], None, **launch.settings(problem, x.dtype))

    return layer


def torch_int4(matrix: Matrix) -> Layer:
    pairs = matrix.codes[:, ::2] << 4 | matrix.codes[:, 1::2]
    weight = torch.ops.aten._convert_weight_to_int4pack(pairs.contiguous(), 8)
    scales = torch.stack([matrix.scales.T, torch.zeros_like(matrix.scales.T)], -1).contiguous()
    return lambda x: torch.ops.aten._weight_int4pack_mm(x, weight, matrix.scheme.group, scales)


def sixteen_bit(matrix: Matrix) -> Layer:
    weight = matrix.dequantized().to(matrix.scheme.dtype)
    return functools.partial(torch.nn.functional.linear, weight=weight)


def _operands(matrix: Matrix) -> Operands:
    zero = torch.tensor(int4.SYMMETRIC_ZERO, dtype=torch.int32, device=matrix.codes.device)
    words = packing.pack(matrix.codes, 4).T.contiguous()
    return Operands(words, matrix.scales.T.contiguous(), zero)
