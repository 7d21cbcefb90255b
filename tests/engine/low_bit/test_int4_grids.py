"""How the int4 kernel's default launches fill each card, for the layers of real models."""

import itertools
from dataclasses import replace

import pytest
import torch

from vllm_gemlite.gemm import batches
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.int4 import configs, grids
from vllm_gemlite.gemm.int4.configs import BUCKETS, Int4Problem
from vllm_gemlite.gemm.int4.grids import Grid, Tiling

CARDS = {
    "A100": Gpu("A100", 80, 108, 0),
    "RTX 4090": Gpu("RTX 4090", 89, 128, 0),
    "H100": Gpu("H100", 90, 132, 0),
    "B200": Gpu("B200", 100, 148, 0),
    "RTX 5090": Gpu("RTX 5090", 120, 170, 0),
}
# The hidden size, the widths of the queries and of the keys, the MLP's width, and the GPUs.
MODELS = {
    "Llama-3.2-1B": (2048, 2048, 512, 8192, 1),
    "Llama-3.1-8B": (4096, 4096, 1024, 14336, 1),
    "Llama-3.1-70B": (8192, 8192, 1024, 28672, 1),
    "Llama-3.1-70B on four": (8192, 8192, 1024, 28672, 4),
    "Qwen2.5-7B": (3584, 3584, 512, 18944, 1),
    "Qwen3-4B": (2560, 4096, 1024, 9728, 1),
    "Qwen3-32B on two": (5120, 8192, 1024, 25600, 2),
    "Gemma-3-27B": (5376, 4096, 2048, 21504, 1),
    "Phi-4": (5120, 5120, 1280, 17920, 1),
}
BATCH_SIZES = [1, 16, 32, 64, 100, 192, 256, 300, 700, 1024, 2048, 8192]


def layers():
    for hidden, queries, keys, mlp, gpus in MODELS.values():
        for k, n in (
            (hidden, (queries + 2 * keys) // gpus),
            (queries // gpus, hidden),
            (hidden, 2 * mlp // gpus),
            (mlp // gpus, hidden),
        ):
            yield Int4Problem(torch.bfloat16, n, k, 128, "symmetric")


def nearly_empty_share(tiling, grid, places):
    """For how much of a whole tile's time a later wave leaves three places in four idle.

    Programs start in order, each as soon as a place is free. A step takes one unit of time.
    """
    if grid.programs <= places:
        return 0
    ends = [0] * places
    for first in range(0, tiling.steps, grid.steps):
        ends = run(ends, grid.split_tiles, min(grid.steps, tiling.steps - first))
    ends = run(ends, tiling.tiles - grid.split_tiles, tiling.steps)
    return (ends[-1] - ends[-places // 4]) / tiling.steps


def run(ends, programs, steps):
    """When each place is free, in order, after so many more programs."""
    waves, rest = divmod(programs, len(ends))
    return sorted(end + steps * (waves + (place < rest)) for place, end in enumerate(ends))


@pytest.mark.parametrize("card", CARDS)
def test_no_untimed_launch_leaves_a_nearly_empty_last_wave(card):
    """However many programs the compiled kernel turns out to fit on an SM."""
    gpu = CARDS[card]
    for problem, rows in itertools.product(layers(), BATCH_SIZES):
        bucket = BUCKETS[batches.bucket_index(BUCKETS, rows)]
        config = configs.defaults(bucket, gpu)[0]
        for resident in 1, 2, 3, 4:
            tiling, grid = config.tiling(rows, problem), config.grid(rows, problem, gpu, resident)
            share = nearly_empty_share(tiling, grid, resident * gpu.sm_count)
            assert share <= 1 / 4, (problem, rows, config, resident, grid)


def test_the_few_tiles_beyond_a_wave_are_split_and_would_otherwise_be_noticed():
    """Llama-8B's gate and up on an A100."""
    tiling = Tiling(tiles=224, steps=32)
    assert nearly_empty_share(tiling, grids.plan(tiling, 108, wanted=0, resident=2), 216) == 1
    assert grids.plan(tiling, 108, wanted=2, resident=2) == Grid(216 + 8 * 16, 8, 16, 2)


def test_every_part_has_work_and_the_partial_sums_fit_in_one_wave():
    for tiles, steps, wanted, resident in itertools.product(
        range(1, 60), [1, 2, 7, 33], range(4), [1, 3]
    ):
        grid = grids.plan(Tiling(tiles, steps), 6, wanted, resident)
        assert (grid.parts - 1) * grid.steps < steps <= grid.parts * grid.steps
        assert grid.programs == tiles - grid.split_tiles + grid.split_tiles * grid.parts
        assert grid.split_tiles * grid.parts <= 6 * resident


@pytest.mark.parametrize("card", CARDS)
def test_the_defaults_of_all_layers_come_from_12_tiles_at_most(card):
    gpu = CARDS[card]
    defaults = [config for rows in BUCKETS for config in configs.defaults(rows, gpu)]
    assert len({replace(config, programs_per_sm=0) for config in defaults}) <= 12


def test_registers_shared_memory_or_warps_limit_the_programs_on_an_sm():
    assert CARDS["A100"].resident_programs(warps=4, registers=96, shared_bytes=61 << 10) == 2
    assert CARDS["H100"].resident_programs(warps=4, registers=96, shared_bytes=61 << 10) == 3
    assert CARDS["H100"].resident_programs(warps=4, registers=169, shared_bytes=61 << 10) == 2
    assert CARDS["RTX 4090"].resident_programs(warps=8, registers=32, shared_bytes=0) == 6
