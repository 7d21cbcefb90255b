"""Run the int4 kernel with a given config."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import torch

from vllm_gemlite.formats.int4 import PADDING, WHOLE_ROW, Int4Weights, Zeros
from vllm_gemlite.gemm.batches import aligned
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.int4 import counters
from vllm_gemlite.gemm.int4.configs import Int4Config, Int4Problem
from vllm_gemlite.gemm.int4.grids import ceil_div

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


class Kernel(NamedTuple):
    """One compilation, loaded on one device."""

    compiled: "CompiledKernel"
    constants: tuple[object, ...]
    resident: int
    """How many of its programs an SM holds at once."""


class Launch:
    """What is the same in every call for one shape of layer, batch size, config and device.

    It holds no tensor, address or stream, so nothing that moves the weights can make it stale.
    """

    def __init__(
        self, problem: Int4Problem, rows: int, config: Int4Config, gpu: Gpu, device: torch.device
    ) -> None:
        dtype, n, k, group, zeros = problem
        self.kernel = kernel = _load(dtype, group, zeros, config, gpu, device)
        self.grid = grid = config.grid(rows, problem, gpu, kernel.resident)
        self._run = kernel.compiled[grid.programs, 1, 1]
        self._device, self._rows, self._n, self._width = device, rows, n, n + -n % 8
        self._partial_sums = grid.split_tiles * grid.parts * config.m * config.n
        sizes = rows, n, k // 8, ceil_div(n, PADDING), grid.split_tiles, grid.parts, grid.steps
        has_groups = int(group != WHOLE_ROW)
        self._unbiased = (*sizes, has_groups, 0, *kernel.constants)
        self._biased = (*sizes, has_groups, 1, *kernel.constants)

    def __call__(
        self, x: torch.Tensor, weights: Int4Weights, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """`x @ weights + bias`. `x` and `bias` are contiguous, of one type; `x` is aligned."""
        words, scales, zeros = aligned(weights.words), aligned(weights.scales), weights.zeros
        if zeros is not None:
            zeros = aligned(zeros)
        scalars = self._biased
        if bias is None:
            bias, scalars = scales, self._unbiased
        output = x.new_empty(self._rows, self._width)
        partials = arrivals = words  # Only a launch that splits K follows these pointers.
        if self._partial_sums:
            # The partial sums belong to this call, so torch keeps them from other streams.
            partials = x.new_empty(self._partial_sums, dtype=torch.float32)
            arrivals = counters.take(self.grid.split_tiles, self._device)
        tensors = x, words, scales, zeros, bias, output, partials, arrivals
        self._run(*tensors, *scalars, stream=counters.current_stream(self._device))
        if self._width != self._n:
            return output[:, : self._n].clone(memory_format=torch.contiguous_format)
        return output


def multiply(
    x: torch.Tensor, weights: Int4Weights, bias: torch.Tensor | None, config: Int4Config, gpu: Gpu
) -> torch.Tensor:
    """`x @ weights + bias`. `x` is a matrix with at least one row."""
    launch = Launch(Int4Problem.of(weights), len(x), config, gpu, x.device)
    return launch(aligned(x), weights, bias)


@functools.cache
def _load(
    dtype: torch.dtype, group: int, zeros: Zeros, config: Int4Config, gpu: Gpu, device: torch.device
) -> Kernel:
    """Compile for aligned tensors of any size, and load the result on the device."""
    # Importing Triton's language takes a second, which only a worker that needs it should spend.
    from vllm_gemlite.gemm.int4.kernel import RUNTIME_INTEGERS, int4_matmul

    zeros_dtype = {"symmetric": None, "integer": torch.int32, "float": dtype}[zeros]
    pointers = dtype, torch.int32, dtype, zeros_dtype, dtype, dtype, torch.float32, torch.int32
    if group == WHOLE_ROW:
        group = PADDING
    tile = config.m, config.n, config.k, config.warps, config.slices, config.stages
    constants = group, zeros, *tile, config.wgmma, config.pdl
    with torch.cuda.device(device if device.type == "cuda" else -1):
        compiled = int4_matmul.warmup(
            *pointers,
            *[0] * len(RUNTIME_INTEGERS),
            *constants,
            grid=(1,),
            num_warps=config.warps,
            num_stages=config.stages,
            launch_pdl=config.pdl,
        )
        compiled[1, 1, 1]  # This loads it, which tells its registers, or raises `OutOfResources`.
    resident = gpu.resident_programs(config.warps, compiled.n_regs, compiled.metadata.shared)
    return Kernel(compiled, constants, resident)
