"""A job for `compiler_process` that reads the machine code of the int4 kernel's tiles."""

import torch

from low_bit import dry_run
from machine_code import MachineCode
from vllm_gemlite.gemm import device
from vllm_gemlite.gemm.int4 import configs, launch
from vllm_gemlite.gemm.int4.configs import Int4Problem


def find_faults(gpu, dtype, zeros, group):
    """What is amiss with each default tile. The first, which may serve untimed, must fit twice."""
    dry_run.plug_in(gpu)
    gpu, faults = device.current(), []
    problem = Int4Problem(getattr(torch, dtype), 4096, 4096, group, zeros)
    for rows in configs.BUCKETS:
        for config in configs.defaults(rows, gpu):
            kernel = launch.Launch(problem, rows, config, gpu, torch.device("cpu")).kernel
            code = MachineCode.read(kernel.compiled.asm["cubin"])
            assert kernel.compiled.n_regs == code.registers
            faults += [
                f"{config}: {count} {name}" for name, count in code.faults().items() if count
            ]
            if config == configs.defaults(rows, gpu)[0] and kernel.resident < 2:
                faults.append(f"{config}: an SM holds only {kernel.resident}")
    return faults
