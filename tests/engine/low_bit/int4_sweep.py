"""Seeded cases for the int4 kernel: every kind of layer and config, on awkward shapes.

`python -m low_bit.int4_sweep FIRST LAST` runs that range of seeds, and reports on it.
"""

import random
import sys
from dataclasses import dataclass, replace

import torch

from low_bit import DEVICE, reference
from vllm_gemlite.formats import int4
from vllm_gemlite.formats.catalog import FORMATS
from vllm_gemlite.gemm import batches, device
from vllm_gemlite.gemm.int4 import configs, counters, launch

FORMAT = FORMATS["uint4.a16"]
KINDS = [
    (dtype, zeros, group)
    for group in (128, 32, 64, -1)
    for zeros in ("symmetric", "integer", "float")
    for dtype in (torch.float16, torch.bfloat16)
]
OUTPUTS = [1, 7, 16, 40, 100, 128, 136, 200, 256, 264, 391]
ROWS = [1, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 100, 129, 257, 300]
MOST_STEPS = 60
"""The interpreter takes milliseconds for each step, so a case is drawn again if it has more."""


@dataclass
class Case:
    problem: configs.Int4Problem
    rows: int
    has_bias: bool
    config: configs.Int4Config
    gpu: device.Gpu


def draw(seed):
    rng, gpu = random.Random(seed), device.current()
    dtype, zeros, group = KINDS[seed % len(KINDS)]
    while True:
        rows, n = rng.choice(ROWS), rng.choice(OUTPUTS)
        k = rng.randrange(0, 2400, max(group, 8)) + max(group, 8)
        bucket = configs.BUCKETS[batches.bucket_index(configs.BUCKETS, rows)]
        problem = configs.Int4Problem(dtype, n, k, group, zeros)
        tiles, variants = configs.defaults(bucket, gpu), configs.variants(bucket, problem, gpu)
        config = rng.choice([rng.choice(tiles), rng.choice(variants)])
        config = replace(config, pdl=gpu.capability >= 90 and rng.random() < 0.2)
        tiling = config.tiling(rows, problem)
        if tiling.tiles * tiling.steps <= MOST_STEPS:
            # Such small layers would never fill a real GPU, and so always be split alike.
            small_gpu = replace(gpu, sm_count=rng.choice([2, 3, 4, 4, 12]))
            return Case(problem, rows, rng.random() < 0.5, config, small_gpu)


def random_layer(problem):
    """In the kernel's layout on the device, and dequantized by code that shares nothing with it."""
    dtype, n, k, group, zeros = problem
    operands = reference.random_layer(FORMAT, dtype, k, n, group, zeros == "symmetric")
    if zeros == "integer":
        operands = operands._replace(zeros=torch.randint(16, operands.zeros.shape).to(dtype))
    return int4.repack(reference.to(DEVICE, operands), zeros), reference.dequantize(
        FORMAT, operands
    )


def errors(actual, x, weight, bias=None):
    """In epsilons, against float64: the whole output's relative error, and the worst element's.

    Both are relative to the outputs' usual sizes, which a few outputs can fall short of by chance.
    """
    assert actual.dtype == x.dtype
    x, eps = x.cpu().double(), torch.finfo(x.dtype).eps
    bias = torch.zeros(len(weight)) if bias is None else bias.cpu().double()
    expected = x @ weight.T + bias
    usual = (x.square() @ weight.square().T + bias.square()).sqrt()
    off = (actual.cpu().double() - expected).abs().nan_to_num(torch.inf)
    size = torch.maximum(usual, expected.abs())
    return (off.norm() / max(usual.norm(), expected.norm()) / eps).item(), (
        off / size
    ).max().item() / eps


def is_right(*arguments):
    whole, worst = errors(*arguments)
    return whole < 1 and worst < 2.5


def run(seed):
    """The case, its errors, and whether a second run gave the same bits and left no count."""
    case = draw(seed)
    torch.manual_seed(seed)
    weights, weight = random_layer(case.problem)
    dtype = case.problem.dtype
    x = (torch.randn(case.rows, weights.k) * (0.5 + torch.rand(case.rows, 1))).to(DEVICE, dtype)
    bias = (torch.randn(weights.n) / 4).to(DEVICE, dtype) if case.has_bias else None
    first, second = (launch.multiply(x, weights, bias, case.config, case.gpu) for _ in range(2))
    repeats = torch.equal(first, second) and not counters.take(1, x.device).any()
    return case, errors(first, x, weight, bias), repeats


def main(first, last):
    results = [run(seed) for seed in range(first, last)]
    failed = [each for each in results if not (each[1][0] < 1 and each[1][1] < 2.5 and each[2])]
    print(*failed, sep="\n")
    whole, worst = (max(each[1][which] for each in results) for which in (0, 1))
    print(f"{len(results)} cases, {len(failed)} failed")
    print(f"At most {whole:.2f} eps for a whole output, and {worst:.2f} for an element")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
