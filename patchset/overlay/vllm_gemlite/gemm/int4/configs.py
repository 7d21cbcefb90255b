"""The tiles that suit each batch size and layer."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from vllm_gemlite.formats.int4 import PADDING, Int4Weights, Zeros
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.int4 import grids
from vllm_gemlite.gemm.int4.grids import Grid, Tiling

BUCKETS = (8, 16, 32, 64, 256, 1024)
"""A batch takes the config of the first bucket that holds it, or of the last."""
_CLOSE = 1.15
"""Estimates within this factor do not tell two tiles apart."""
_WAIT_BYTES = 36 * 1024
"""About what an SM could have read while a program starts, or while parts are handed over."""


class Int4Problem(NamedTuple):
    """What the layers that share a plan have in common."""

    dtype: torch.dtype
    n: int
    k: int
    group: int
    zeros: Zeros

    @classmethod
    def of(cls, weights: Int4Weights) -> "Int4Problem":
        return cls(weights.scales.dtype, weights.n, weights.k, weights.group, weights.zeros_kind)

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}-k{self.k}-n{self.n}-g{self.group}-{self.zeros}"


@dataclass(frozen=True)
class Int4Config:
    m: int
    n: int = 128
    k: int = 128
    warps: int = 4
    slices: int = 1
    """The warps form so many teams, each with its own slice of a step's `k` inputs."""
    stages: int = 4
    wgmma: bool = False
    """Use the `wgmma` instruction of sm_90, and not `mma.sync`."""
    programs_per_sm: int = 2
    """K is split until there are about so many. With 0 it is not. This costs no compilation."""
    pdl: bool = False
    """Programmatic dependent launch, from sm_90."""

    def tiling(self, rows: int, problem: Int4Problem) -> Tiling:
        tiles = grids.ceil_div(rows, self.m) * grids.ceil_div(problem.n, self.n)
        return Tiling(tiles, grids.ceil_div(problem.k, self.k))

    def grid(self, rows: int, problem: Int4Problem, gpu: Gpu, resident: int = 0) -> Grid:
        """`resident` is how many programs an SM holds, once the compiled kernel has told."""
        resident = resident or self.programs_per_sm
        return grids.plan(self.tiling(rows, problem), gpu.sm_count, self.programs_per_sm, resident)


def defaults(rows: int, problem: Int4Problem, gpu: Gpu) -> list[Int4Config]:
    """The best config for a bucket by estimate, and the next if it is too close to call."""
    costs = {config: _estimate(config, rows, problem, gpu) for config in tiles(rows, gpu)}
    ranked = sorted(costs, key=costs.__getitem__)
    return [config for config in ranked[:2] if costs[config] <= _CLOSE * costs[ranked[0]]]


def tiles(rows: int, gpu: Gpu) -> list[Int4Config]:
    """All that `defaults` chooses from. Each is one compilation, whatever the layers' shapes.

    Up to 32 rows the aim is to keep memory busy, and beyond that the tensor cores.
    """
    roomy, hopper = gpu.shared_bytes_per_sm > 160 * 1024, gpu.capability == 90
    if rows <= 16:
        plain = Int4Config(rows, stages=6 if roomy else 4)
        sliced = [_sliced(rows, 128, gpu), _sliced(rows, 64, gpu)]
        if rows <= 8:  # With more, so narrow a tile would read twice as much input as weights.
            sliced.append(_sliced(rows, 32, gpu))
        return [plain, *sliced]
    if rows <= 32:
        return [Int4Config(rows, stages=5 if roomy else 3)]
    short = Int4Config(64, k=64, stages=5 if roomy else 4, wgmma=hopper)
    if rows <= 64 or not hopper:  # With `mma.sync`, a taller tile runs out of registers.
        return [short]
    tall = Int4Config(128, k=64, wgmma=True)
    if rows <= 256:
        return [short, tall]
    return [tall]


def variants(rows: int, problem: Int4Problem, gpu: Gpu) -> list[Int4Config]:
    """The configs worth timing in a search, the defaults first."""
    likely = defaults(rows, problem, gpu)
    best, plain = likely[0], tiles(rows, gpu)[0]
    shapes = [
        *tiles(rows, gpu),
        replace(best, stages=best.stages - 1),
        replace(best, stages=best.stages + 2),
        replace(plain, n=64),
        replace(plain, warps=8),
        replace(plain, k=64 if plain.k == 128 else 128),
    ]
    if rows > 32:
        shapes.append(replace(plain, m=128 if plain.m == 64 else 64))
    if grids.ceil_div(problem.n, PADDING) % 2 == 0:  # A tile must not reach beyond the padding.
        shapes.append(replace(plain, n=256, warps=8))
    if gpu.capability == 90:
        shapes.append(replace(plain, wgmma=not plain.wgmma))
    splits = [replace(shape, programs_per_sm=count) for shape in shapes for count in range(5)]
    return list(dict.fromkeys(likely + splits))


def distinct(
    choices: list[Int4Config], rows: int, problem: Int4Problem, gpu: Gpu
) -> list[Int4Config]:
    """The first of each set of configs that come to the same launch."""
    launches: dict[tuple[Int4Config, Grid], Int4Config] = {}
    for config in choices:
        launch = replace(config, programs_per_sm=0), config.grid(rows, problem, gpu)
        launches.setdefault(launch, config)
    return list(launches.values())


@functools.cache
def most_rows(n: int, k: int) -> int:
    """The largest batch for one launch, in which offsets are 32-bit."""
    return (2**31 - 1) // (max(n, k) + PADDING) - 128


def _sliced(rows: int, n: int, gpu: Gpu) -> Int4Config:
    """A program for a whole SM. Each of its warps takes 32 outputs by 128 inputs in a step.

    The narrower the tile, the less need to split K among programs, and the more often the
    inputs are read.
    """
    slices = 256 // n
    k = 128 * slices
    # The codes, the inputs, and the most scales and zeros that any layer has.
    stage_bytes = n * k // 2 + rows * k * 2 + n * k // 8
    buffers = min((gpu.shared_bytes_per_sm - 2048) // stage_bytes, 6)
    return Int4Config(rows, n, k, warps=8, slices=slices, stages=buffers + 1, programs_per_sm=1)


def _estimate(config: Int4Config, rows: int, problem: Int4Problem, gpu: Gpu) -> float:
    """The busiest SM's work, in bytes of weights. It is rough, and serves only to rank tiles.

    Inputs and partial sums come from L2 and need no unpacking, so their bytes count half.
    """
    if rows == BUCKETS[0]:
        rows //= 2  # Most of this bucket's batches are far from full.
    tiling, grid = config.tiling(rows, problem), config.grid(rows, problem, gpu)
    whole = grids.ceil_div(tiling.tiles - grid.split_tiles, gpu.sm_count)
    partial = grids.ceil_div(grid.split_tiles * grid.parts, gpu.sm_count)
    steps = whole * tiling.steps + partial * grid.steps
    if whole:  # A program that is left alone does not make up for the others.
        steps = max(steps, config.programs_per_sm * tiling.steps)
    height = min(rows, config.m)
    # However evenly the work is spread, it goes no faster than memory delivers the weights.
    from_memory = 1.25 * problem.n * problem.k / 2 / gpu.sm_count
    cost = max(steps * config.k * (config.n / 2 + height), from_memory)
    cost += _WAIT_BYTES * grids.ceil_div(whole + partial, config.programs_per_sm)
    if grid.split_tiles == tiling.tiles:  # No other work hides the adding up.
        cost += _WAIT_BYTES + grid.parts * height * config.n * 2
    return cost
