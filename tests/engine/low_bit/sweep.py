"""Seeded cases: real kernels and real tiles, on awkward shapes, against the reference.

`python -m low_bit.sweep FIRST LAST` runs that range of seeds, and reports on it.
"""

import random
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache

import torch

from low_bit import DEVICE, can_run, gemlite_alone, gpu_present, reference
from vllm_gemlite.formats.catalog import FORMATS, Format
from vllm_gemlite.gemm import device
from vllm_gemlite.gemm.gemlite import api, configs, launch, shipped_configs, tuning
from vllm_gemlite.gemm.gemlite.problem import Problem

GROUPS = [8, 16, 24, 32, 48, 64, 96, 128, 160, 256, -1]
OUTPUTS = [1, 7, 16, 24, 40, 64, 72, 100, 128, 136, 200, 264]
MANY_ROWS = [66, 96, 127, 128, 129, 200, 256, 257, 300]
MOST_STEPS = 80
"""The interpreter takes milliseconds for each tile, so a case is drawn again if it has more."""


@dataclass
class Case:
    format: Format
    dtype: torch.dtype
    rows: int
    inputs: int
    outputs: int
    group: int
    variant: bool
    """Symmetric, for integers; calibrated, for NVFP4."""
    kernel: str = ""
    tile: object = None
    """Ours, or a configuration of gemlite's for its own pruner."""


@cache
def shipped(kernel):
    """Every tile in gemlite's tables for NVIDIA cards, once."""
    names = sorted(path.stem for path in api.FOLDER.glob("configs/*.json"))
    entries = (
        entry for name in names if name != "mi300x" for entry in shipped_configs._entries(name)
    )
    return list(dict.fromkeys(tile for _, tile in entries if tile.kernel == kernel))


@cache
def own_configs(kernel, kind):
    with gpu_present():
        return getattr(gemlite_alone.module(api.load(), kernel), f"get_{kind}_config")()


def draw(seed):
    rng = random.Random(seed)
    formats = [each for each in FORMATS.values() if can_run(each.name)]
    # Integers have the most to vary, so each width counts three times.
    formats += [each for each in formats if each.packed_integers] * 2
    format = formats[seed % len(formats)]
    alone, few_rows = rng.random() < 0.35, rng.random() < 0.45
    rows = rng.choice([1, 1, 2, 3, 4]) if few_rows else rng.choice([*range(1, 66), *MANY_ROWS * 3])
    bucket = next(each for each in tuning.BUCKETS if each >= rows)
    own_kernel = rng.choice(
        [k for k in gemlite_alone.kernels_for(format) if ("GEMV" in k) == few_rows] or ["GEMM"]
    )
    while True:
        group = rng.choice(GROUPS) if format.packed_integers else -1
        unit = format.microscaled_group or format.per_word
        inputs = rng.choice([k for k in range(32, 1100) if k % unit == 0 and k % group == 0])
        dtype = rng.choice([torch.float16, torch.bfloat16])
        case = Case(format, dtype, rows, inputs, rng.choice(OUTPUTS), group, rng.random() < 0.5)
        span = format.microscaled_group or (inputs if group == -1 else group)
        problem = Problem(format, dtype, inputs, case.outputs, span)
        if alone:
            kind = rng.choice(["default", "fast_autotune", "fast_autotune", "max_autotune"])
            case.kernel, case.tile = own_kernel, rng.choice(own_configs(own_kernel, kind))
            tile = configs.LaunchConfig.from_gemlite(own_kernel, case.tile.all_kwargs())
            k = min(tile.k, max(32, span & -span)) if format.packed_integers else tile.k
            if few_rows:
                tile = replace(tile, m=1)
            if case.tile.num_stages == 1 and format.per_word == 1 and "GEMV" not in own_kernel:
                continue  # gemlite leaves these out.
        else:
            case.kernel = rng.choice(configs.kernels(problem, bucket))
            offered = configs.default_configs(problem, bucket, device.current())
            offered += shipped_configs.candidates(problem, bucket)
            offered = [each for each in offered if each.kernel == case.kernel]
            tile = configs.clamp_to_problem(
                rng.choice(rng.choice([offered, shipped(case.kernel)])), problem, bucket
            )
            if rng.random() < 0.25:
                tile = rng.choice(configs.neighbours(tile, problem, bucket))
            case.tile, k = tile, tile.k
        steps = -(-rows // tile.m) * -(-case.outputs // tile.n) * -(-inputs // k)
        if format.activations != "a16":
            steps += rows * inputs // 1024
        if steps <= MOST_STEPS:
            return case


def run(seed):
    """The case and its error, or None for the error if its tile does not fit the GPU."""
    from triton.runtime.errors import OutOfResources

    case = draw(seed)
    format, shape = case.format, (case.inputs, case.outputs, case.group)
    torch.manual_seed(seed)
    layer = reference.random_layer(format, case.dtype, *shape, case.variant, case.variant)
    x = (torch.randn(case.rows, case.inputs) * (0.5 + torch.rand(case.rows, 1))).to(case.dtype)
    operands = reference.to(DEVICE, layer)
    try:
        if isinstance(case.tile, configs.LaunchConfig):
            problem = Problem.of(format, case.dtype, operands)
            actual = launch.multiply(x.to(DEVICE), operands, problem, case.tile)
        else:
            gemlite = api.load()
            with gemlite_alone.offering(gemlite, case.kernel, format, case.tile):
                actual = gemlite_alone.multiply(
                    gemlite, case.kernel, x.to(DEVICE), format, operands
                )
    except OutOfResources:
        return case, None
    weight = reference.dequantize(format, layer)
    return case, reference.error(actual, x, weight, format.activations, layer.input_scale)


def main(first, last):
    worst, counts, failures = defaultdict(float), Counter(), 0
    for seed in range(first, last):
        try:
            case, error = run(seed)
        except Exception as failure:
            case, error = draw(seed), torch.inf
            print(f"seed {seed}: {failure!r}")
        if error is None:
            counts["too large for the GPU"] += 1
            continue
        for key in case.format.name, case.kernel, str(case.dtype):
            counts[key] += 1
            worst[key] = max(worst[key], error)
        if error > reference.TOLERANCE:
            failures += 1
            print(f"seed {seed}: error {error:.1f}: {case} {case.tile}", flush=True)
    for key in sorted(counts):
        print(f"{key:22} {counts[key]:5} cases, worst error {worst[key]:.1f} eps")
    print(f"{last - first} cases, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
