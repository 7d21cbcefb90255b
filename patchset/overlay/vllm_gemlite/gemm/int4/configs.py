"""The tiles that suit each batch size and layer."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from vllm_gemlite.formats.int4 import PADDING, Int4Weights, Zeros
from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.int4 import grids
from vllm_gemlite.gemm.int4.grids import Grid, Tiling

BUCKETS = (8, 16, 32, 64, 128, 256, 1024)
"""A batch takes the config of the first bucket that holds it, or of the last."""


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


def defaults(rows: int, gpu: Gpu) -> list[Int4Config]:
    """The configs to time for a bucket. Without timing, the first serves.

    On an H100, one of them is near the best that a wide search finds, for layers of every usual
    shape. Several narrow programs with short pipelines beat one that fills an SM.
    """
    roomy, hopper = gpu.shared_bytes_per_sm > 160 * 1024, gpu.capability == 90
    if rows <= 8:
        narrow = _with_splits(Int4Config(8, n=64), 3, 2, 0)
        sliced = [Int4Config(8, 32, 512, warps=4, slices=4, programs_per_sm=0)]
        if hopper:  # On some other cards it does not fit, or spills.
            sliced.append(Int4Config(8, 32, 1024, warps=8, slices=8, programs_per_sm=0))
        return narrow + sliced
    if rows <= 32:
        wide = Int4Config(rows, wgmma=hopper and rows > 16, stages=4 if roomy else 3)
        return [*_with_splits(replace(wide, n=64), 3, 2, 1), wide]
    if not hopper:  # With `mma.sync`, a larger tile runs out of registers.
        wide = Int4Config(64, k=64, stages=5 if roomy else 4)
        return [wide, *_with_splits(replace(wide, n=64), 3, 2)] if rows <= 256 else [wide]
    short = _with_splits(Int4Config(64, n=64, stages=3, wgmma=True), 3, 2, 1)
    short.append(Int4Config(64, wgmma=True))
    if rows <= 64:
        return short
    tall = Int4Config(128, k=64, wgmma=True)
    if rows > 256:
        return [tall]
    return [*_with_splits(replace(tall, n=64), 2, 3), tall, replace(tall, k=128, stages=3), *short]


def variants(rows: int, problem: Int4Problem, gpu: Gpu) -> list[Int4Config]:
    """The configs worth timing in a search, the defaults first."""
    likely = defaults(rows, gpu)
    first = likely[0]
    shapes = [
        *likely,
        replace(first, stages=first.stages - 1),
        replace(first, stages=first.stages + 2),
        replace(first, n=128),
        replace(first, n=128, warps=8),
        replace(first, k=64 if first.k == 128 else 128),
    ]
    if rows <= 16:
        shapes.append(replace(first, k=256, slices=2))
    if grids.ceil_div(problem.n, PADDING) % 2 == 0:  # A tile must not reach beyond the padding.
        shapes.append(replace(first, n=256, warps=8))
    splits = [config for shape in shapes for config in _with_splits(shape, *range(5))]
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


def _with_splits(config: Int4Config, *programs_per_sm: int) -> list[Int4Config]:
    return [replace(config, programs_per_sm=count) for count in programs_per_sm]
