"""Jobs for `compiler_process` that compile the kernels with `wgmma`, and check their code."""

import contextlib
import importlib.util
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton

import wgmma_races
from low_bit import dry_run, reference
from machine_code import MachineCode
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.gemm import device
from vllm_gemlite.gemm.gemlite import configs, launch
from vllm_gemlite.gemm.gemlite.configs import LaunchConfig
from vllm_gemlite.gemm.gemlite.problem import DTYPES, Problem
from vllm_gemlite.gemm.int4 import configs as int4_configs
from vllm_gemlite.gemm.int4 import kernel as int4_kernel
from vllm_gemlite.gemm.int4 import launch as int4_launch
from vllm_gemlite.gemm.int4 import self_check
from vllm_gemlite.gemm.int4.configs import Int4Problem

WAIT = '_execute("wgmma.wait_group.sync.aligned 0; // $0")'


def assert_no_races(kernels):
    for kernel in filter(_uses_wgmma, kernels):
        code = MachineCode.read(kernel.asm["cubin"])
        assert wgmma_races.count_wgmmas(code), f"No wgmma was recognized in {kernel.name}."
        races = wgmma_races.find(code)
        assert not races, (
            f"{kernel.name} overwrites a wgmma's operand in {len(races)} places, first at "
            f"{races[0]}. Its constants are {list(kernel.src.constants.values())}."
        )


def int4_tiles(extent, dtype, zeros, group, pdl=False):
    """Compile the "default" tiles with `wgmma`, or "all" that a search tries. Return how many."""
    dry_run.plug_in("h100")
    gpu, problem = device.current(), Int4Problem(getattr(torch, dtype), 256, 512, group, zeros)
    weights = self_check.random_weights(problem, torch.Generator())
    for rows in int4_configs.BUCKETS:
        variants = int4_configs.variants(rows, problem, gpu)
        x = torch.empty(rows, problem.k, dtype=problem.dtype)
        for config in variants if extent == "all" else int4_configs.defaults(rows, gpu):
            if config.wgmma:
                with contextlib.suppress(triton.OutOfResources):
                    int4_launch.multiply(x, weights, None, replace(config, pdl=pdl), gpu)
    return _count_with_wgmma()


def int4_without_its_wait():
    source = Path(int4_kernel.__file__).read_text()
    assert source.count(WAIT) == 1
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "unfixed.py")
        path.write_text(source.replace(WAIT, "pass"))
        spec = importlib.util.spec_from_file_location("unfixed", path)
        spec.loader.exec_module(unfixed := importlib.util.module_from_spec(spec))
        int4_kernel.int4_matmul = unfixed.int4_matmul
        return int4_tiles("default", "bfloat16", "symmetric", 128)


def gemlite_tiles(*cases):
    """Compile a pipelined tile for each format and kernel. Return how many have `wgmma`."""
    dry_run.plug_in("h100")
    for format, kernel in cases:
        config = LaunchConfig(kernel, 64, 64, 64, split=2, stages=3)
        _launch_gemlite(FORMATS[format], torch.bfloat16, (2048, 128), 64, config)
    return _count_with_wgmma()


def random_gemlite_tiles(format, count):
    """The same for tiles from all that a search can reach, on shapes with masks and without."""
    dry_run.plug_in("h100")
    rng = random.Random(format)
    for _ in range(count):
        config = LaunchConfig(
            rng.choice([configs.GEMM, configs.GEMM_SPLITK]),
            m=rng.choice([16, 32, 64, 64, 128, 128, 256]),
            n=rng.choice([16, 32, 64, 64, 128, 128, 256]),
            k=rng.choice([32, 64, 128, 256]),
            split=rng.choice([1, 2, 8]),
            order=rng.randrange(4),
            warps=rng.choice([4, 8]),
            stages=rng.randint(1, 5),
        )
        shape = rng.choice([256, 1152, 4096]), rng.choice([200, 512])
        rows = config.m - rng.randrange(2)
        _launch_gemlite(FORMATS[format], rng.choice(DTYPES), shape, rows, config)
    return _count_with_wgmma()


def _launch_gemlite(format, dtype, shape, rows, config):
    operands = reference.random_layer(format, dtype, *shape, 128)
    problem = Problem.of(format, dtype, operands)
    config = configs.clamp_to_problem(config, problem, rows)
    with contextlib.suppress(triton.OutOfResources):
        launch.multiply(torch.zeros(rows, problem.k, dtype=dtype), operands, problem, config)


def _uses_wgmma(kernel):
    return "wgmma.mma_async" in kernel.asm["ptx"]


def _count_with_wgmma():
    return sum(map(_uses_wgmma, dry_run.compiled))
