"""The cost of one call of the int4 op, on a GPU that is not there."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from machine_code import Instruction, MachineCode, matching
from vllm_cpu_testbed import pretend_gpu
from vllm_gemlite.formats.int4 import WHOLE_ROW, Int4Weights
from vllm_gemlite.gemm import batches
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.int4 import configs, op, self_check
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
_launched: list[object] = []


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


def count(arch: int, problem: Int4Problem, batch_sizes: Sequence[int], folder: Path) -> list[Cost]:
    """Prepare a layer as a worker does, and call it with each batch size."""
    gpu, weights = GPUS[arch], _empty_weights(problem)
    triton.runtime.driver.set_active(_RecordingDriver(gpu.name, arch, gpu.sm_count))
    # Nothing is launched, so there is no result to check.
    unchecked = SimpleNamespace(weights=weights, check=lambda *_: None)
    needed = configs.BUCKETS[: batches.bucket_index(configs.BUCKETS, max(batch_sizes)) + 1]
    with (
        mock.patch.object(self_check, "Sample", return_value=unchecked),
        mock.patch.object(op, "BUCKETS", needed),  # The taller tiles are slow to compile.
    ):
        op.prepare(problem, torch.device("cpu"), Int4Tuner(gpu, "off"))
    plan = op.plans[problem]
    assert plan is not None

    costs = []
    for rows in batch_sizes:
        x = torch.empty(rows, problem.k, dtype=problem.dtype)
        bias = torch.empty(problem.n, dtype=problem.dtype)
        op.run(x, weights, bias)  # The first call on a stream makes its counters.
        _launched.clear()
        with _CountingOperations() as operations:  # type: ignore[no-untyped-call]
            op.run(x, weights, bias)
        launch = plan.launch_for(rows, x.device)
        compiled, grid = launch.kernel.compiled, launch.grid
        cubin = folder / f"sm_{arch}-{compiled.hash[:16]}.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        code = _read(compiled.asm["cubin"])
        loop = code.main_loop()
        config = plan.configs[batches.bucket_index(configs.BUCKETS, rows)]
        costs.append(
            Cost(
                arch=arch,
                dtype=str(problem.dtype).removeprefix("torch."),
                zeros=problem.zeros,
                group=problem.group,
                rows=rows,
                n=problem.n,
                k=problem.k,
                launches=len(_launched) + operations.count,
                loop_instructions=len(loop),
                instructions_per_weight=round(len(loop) / _weights_per_pass(loop, config), 3),
                cubin=str(cubin),
                registers=code.registers,
                shared_bytes=compiled.metadata.shared,
                programs=grid.programs,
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


class _RecordingDriver(pretend_gpu.Gpu):
    def launcher_cls(self, *_: object) -> Callable[..., None]:
        return lambda *arguments: _launched.append(arguments)


def _weights_per_pass(loop: list[Instruction], config: Int4Config) -> float:
    """For one thread. A matrix instruction takes 8 from it, and `mma.sync` covers only 8 rows."""
    return 8 * len(matching(loop, "HGMMA")) or 8 * len(matching(loop, "HMMA")) / (config.m // 8)
