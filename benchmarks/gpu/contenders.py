"""The kernels that multiply by one matrix of symmetric 4-bit weights, each set up its own way."""

import functools
import importlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vllm_gemlite.kernels import launch, op, packing, tuning
from vllm_gemlite.kernels.formats import FORMATS, Operands, Problem
from vllm_gemlite.kernels.pinning import pinned

GROUP = 128
FORMAT = FORMATS["uint4.a16"]

Layer = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Matrix:
    codes: torch.Tensor
    """Outputs by inputs, from 0 to 15. The zero point is 8."""
    scales: torch.Tensor
    """Groups by outputs."""

    @classmethod
    def random(cls, inputs: int, outputs: int, dtype: torch.dtype, device: str) -> "Matrix":
        codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=device)
        scales = (0.5 + torch.rand(inputs // GROUP, outputs, device=device)) / (5 * inputs**0.5)
        return cls(codes, scales.to(dtype))

    def dequantized(self) -> torch.Tensor:
        return (self.codes.to(self.scales.dtype) - 8) * self.scales.T.repeat_interleave(GROUP, 1)

    def operands(self) -> Operands:
        zero = torch.tensor(8, dtype=torch.int32, device=self.codes.device)
        return Operands(packing.pack(self.codes, 4).T.contiguous(), self.scales.clone(), zero)

    @property
    def problem(self) -> Problem:
        outputs, inputs = self.codes.shape
        return Problem(FORMAT, self.scales.dtype, inputs, outputs, GROUP, one_zero=True)


def ours(matrix: Matrix, tuner: tuning.Tuner) -> Layer:
    operands = matrix.operands()
    if matrix.problem not in op.plans:
        op.prepare(matrix.problem, operands, tuner)
    return lambda x: op.linear(x, operands, FORMAT.name)


def released(matrix: Matrix) -> Layer:
    """As its users get it: its own layout, choice of kernel, table and autotuner."""
    gemlite = importlib.import_module("gemlite")
    kind = gemlite.dtypes.TORCH_TO_DTYPE[matrix.scales.dtype]
    outputs, inputs = matrix.codes.shape
    layer = gemlite.GemLiteLinear(4, GROUP, inputs, outputs, kind, kind)
    layer.pack(matrix.codes, matrix.scales.T.contiguous(), 8)
    return layer.forward  # type: ignore[no-any-return]


def released_with_our_tiles(matrix: Matrix) -> Layer:
    """Against `ours`, this shows what the fixes alone cost."""
    kernels = importlib.import_module("gemlite").core.GEMLITE_TRITON_MAPPING
    problem, operands = matrix.problem, matrix.operands()

    def layer(x: torch.Tensor) -> torch.Tensor:
        tile = op.plans[problem][tuning.BUCKETS.index(len(x))]
        kernel, settings = kernels[tile.kernel], launch.settings(problem, x.dtype)
        with pinned(kernel.kernel[0], launch.config(problem, tile)):
            return kernel.forward(x, *operands[:3], None, **settings)  # type: ignore[no-any-return]

    return layer


def torch_int4(matrix: Matrix) -> Layer:
    pairs = matrix.codes[:, ::2] << 4 | matrix.codes[:, 1::2]
    weight = torch.ops.aten._convert_weight_to_int4pack(pairs.contiguous(), 8)
    scales = torch.stack([matrix.scales, torch.zeros_like(matrix.scales)], -1)
    return lambda x: torch.ops.aten._weight_int4pack_mm(x, weight, GROUP, scales)


def sixteen_bit(matrix: Matrix) -> Layer:
    return functools.partial(torch.nn.functional.linear, weight=matrix.dequantized())


def in_vllm(matrix: Matrix, backend: Any) -> Layer:
    """A GPTQ layer, as `--linear-backend` would run it."""
    from vllm import distributed
    from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig

    outputs, inputs = matrix.codes.shape
    gptq = AutoGPTQConfig.from_config(
        {"bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}
    )
    with set_current_vllm_config(VllmConfig(kernel_config=KernelConfig(linear_backend=backend))):
        if not distributed.model_parallel_is_initialized():
            store = f"file://{tempfile.mkdtemp()}/store"
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
        with matrix.codes.device:
            layer: Any = ReplicatedLinear(
                inputs, outputs, False, params_dtype=matrix.scales.dtype, quant_config=gptq
            )
        layer.qweight.data.copy_(matrix.operands().weight)
        layer.scales.data.copy_(matrix.scales)
        # vLLM falls back on another kernel where it has none of the backend's.
        if backend not in (chosen := kernel_name(layer.quant_method)).lower():
            raise RuntimeError(f"vLLM chose {chosen}")
        layer.quant_method.process_weights_after_loading(layer)
    return lambda x: layer.quant_method.apply(layer, x)


def kernel_name(method: object) -> str:
    """For a quantization method or scheme, which keeps its kernel under one of these names."""
    kernels = (getattr(method, name, None) for name in ("kernel", "fp8_linear", "linear_kernel"))
    return type(next(filter(None, kernels), method)).__name__
