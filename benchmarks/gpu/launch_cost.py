"""The cost of one call of the int4 op, on a GPU that is not there."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.compiler import CompiledKernel

from machine_code import Instruction, MachineCode, matching
from vllm_cpu_testbed import pretend_gpu
from vllm_gemlite.formats.int4 import WHOLE_ROW, Int4Weights
from vllm_gemlite.gemm import batches
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.int4 import configs, kernel, op, self_check
from vllm_gemlite.gemm.int4.configs import Int4Config, Int4Problem
from vllm_gemlite.gemm.int4.tuning import Int4Tuner

GPUS = {
    each.capability: each
    for each in (
        Gpu("A100", 80, 108, 0),
        Gpu("A40", 86, 84, 0),
        Gpu("RTX 4090", 89, 128, 0),
        Gpu("H100", 90, 132, 0),
        Gpu("B200", 100, 148, 0),
        Gpu("RTX 5090", 120, 170, 0),
    )
}
_REGISTERS_PER_SM = 65536
_RESERVED_SHARED_BYTES = 1024
"""The driver takes this much for each program, and an SM has as much more than one may use."""


@dataclass
class Cost:
    arch: int
    dtype: str
    zeros: str
    group: int
    rows: int
    n: int
    k: int
    launches: int
    """Triton's, and torch's operations other than allocations and views."""
    loop_instructions: int
    instructions_per_weight: float
    spill_bytes: int
    cubin: str
    loop_conversions: int
    """`I2F` instructions."""
    loop_blocking_loads: int
    """Loads from global memory that the loop waits for at once."""
    float_atomics: int
    registers: int
    shared_bytes: int
    programs: int
    weight_bytes_in_flight_per_sm: int
    """Requested and not yet waited for, when there are fewest. The mean over the SMs."""


def count(arch: int, problem: Int4Problem, batch_sizes: Sequence[int], folder: Path) -> list[Cost]:
    """Prepare a layer as a worker does, and call it with each batch size."""
    gpu, weights = GPUS[arch], _empty_weights(problem)
    driver = pretend_gpu.Gpu(gpu.name, arch, gpu.sm_count)
    triton.runtime.driver.set_active(driver)
    # Nothing is launched, so there is no result to check.
    unchecked = SimpleNamespace(weights=weights, check=lambda *_: None)
    with mock.patch.object(self_check, "Sample", return_value=unchecked):
        op.prepare(problem, torch.device("cpu"), Int4Tuner(gpu, "fast"))
    plan = op.plans[problem]
    assert plan is not None

    costs = []
    for rows in batch_sizes:
        x = torch.empty(rows, problem.k, dtype=problem.dtype)
        bias = torch.empty(problem.n, dtype=problem.dtype)
        op.run(x, weights, bias)  # The first call on a stream makes its counters.
        launched, operations = _record(functools.partial(op.run, x, weights, bias))
        compiled, grid = launched[0]
        cubin = folder / f"sm_{arch}-{compiled.hash[:16]}.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        code = _read(compiled.asm["cubin"])
        loop = code.main_loop()
        config = plan.configs[batches.bucket_index(configs.BUCKETS, rows)]
        resident = _resident_programs(compiled, code, driver.shared_memory) * gpu.sm_count
        in_flight = sorted(_bytes_in_flight(loop, config, problem, rows, gpu))[:resident]
        costs.append(
            Cost(
                arch=arch,
                dtype=str(problem.dtype).removeprefix("torch."),
                zeros=problem.zeros,
                group=problem.group,
                rows=rows,
                n=problem.n,
                k=problem.k,
                launches=len(launched) + operations,
                loop_instructions=len(loop),
                instructions_per_weight=round(len(loop) / _weights_per_pass(loop, config), 3),
                cubin=str(cubin),
                registers=code.registers,
                shared_bytes=compiled.metadata.shared,
                programs=math.prod(grid),
                weight_bytes_in_flight_per_sm=sum(in_flight) // gpu.sm_count,
                **code.faults(),
            )
        )
    return costs


_read = functools.cache(MachineCode.read)


def _empty_weights(problem: Int4Problem) -> Int4Weights:
    dtype, n, k, group, kind = problem
    scales = torch.empty(1 if group == WHOLE_ROW else k // group, n, dtype=dtype)
    packed = torch.empty(len(scales), n // 8, dtype=torch.int32)
    zeros = {"symmetric": None, "integer": packed, "float": scales}[kind]
    words = torch.empty(k // 64, n // 16, 128, dtype=torch.int32)
    return Int4Weights(words, scales, zeros, n, k, group)


class _CountingOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if not func.is_view and "empty" not in func.name():
            self.count += 1
        return func(*args, **kwargs or {})


def _record(call: Callable[[], object]) -> tuple[list[tuple[CompiledKernel, list[int]]], int]:
    """Each Triton kernel that `call` launches, with its grid, and how many torch operations."""
    launched, run = [], triton.JITFunction.run

    def recording(function: triton.JITFunction, *args: object, **kwargs: list[int]) -> object:
        launched.append((run(function, *args, **kwargs), kwargs["grid"]))
        return launched[-1][0]

    operations = _CountingOperations()  # type: ignore[no-untyped-call]
    with mock.patch.object(type(kernel.int4_matmul), "run", recording), operations:
        call()
    return launched, operations.count


def _weights_per_pass(loop: list[Instruction], config: Int4Config) -> float:
    """For one thread. A matrix instruction takes 8 from it, and `mma.sync` covers only 8 rows."""
    return 8 * len(matching(loop, "HGMMA")) or 8 * len(matching(loop, "HMMA")) / (config.m // 8)


def _resident_programs(compiled: CompiledKernel, code: MachineCode, most_shared: int) -> int:
    """How many programs an SM has the registers and the shared memory for."""
    registers = math.ceil(code.registers / 8) * 8 * 32 * compiled.metadata.num_warps
    shared = compiled.metadata.shared + _RESERVED_SHARED_BYTES
    return int(
        min(_REGISTERS_PER_SM // registers, (most_shared + _RESERVED_SHARED_BYTES) // shared)
    )


def _bytes_in_flight(
    loop: list[Instruction], config: Int4Config, problem: Int4Problem, rows: int, gpu: Gpu
) -> Iterator[int]:
    """For each program. The loop's wait says how many batches of copies may be unfinished."""
    waits = [re.search(r"SB0, 0x(\w+)", each.operands) for each in matching(loop, "DEPBAR")]
    unfinished = min((int(wait[1], 16) for wait in waits if wait), default=0)
    steps_ahead = unfinished // max(len(matching(loop, "LDGDEPBAR")), 1)
    grid = configs.grid(config, rows, problem.n, problem.k, gpu)
    for part in range(grid.parts):
        steps = min(grid.steps, math.ceil(problem.k / config.k) - part * grid.steps)
        size = min(steps, steps_ahead) * config.n * config.k // 2
        yield from [size] * (grid.n_tiles * grid.m_tiles)
