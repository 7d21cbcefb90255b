"""The tile for each batch size, and how many programs share the sum over K."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from vllm_gemlite.formats.int4 import PADDING, Int4Weights, Zeros
from vllm_gemlite.gemm.device import Gpu

BUCKETS = (8, 16, 32, 64, 256, 1024)
"""A batch takes the config of the first bucket that holds it, or of the last."""
_MOST_PARTS = 16
_ROOMY = (80, 90, 100, 103)
"""These architectures have over 160 KB of shared memory in an SM. The others have 100."""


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
    stages: int = 4
    wgmma: bool = False
    """Use the `wgmma` instruction of sm_90, and not `mma.sync`."""
    programs_per_sm: int = 2
    """K is split until there are about so many. With 0 it is not. This costs no compilation."""
    pdl: bool = False
    """Programmatic dependent launch, from sm_90."""


class Grid(NamedTuple):
    n_tiles: int
    parts: int
    m_tiles: int
    steps: int
    """In each part of K. The last may have fewer."""


def default(rows: int, gpu: Gpu) -> Int4Config:
    """The config for a bucket when nothing has been measured.

    Up to 32 rows the aim is to keep memory busy, with as many stages as leave room for two
    programs on an SM. Beyond that it is to keep the tensor cores busy.
    """
    roomy, hopper = gpu.capability in _ROOMY, gpu.capability == 90
    if rows <= 16:
        return Int4Config(rows, stages=6 if roomy else 4)
    if rows <= 32:
        return Int4Config(rows, stages=5 if roomy else 3)
    if rows <= 256 or not hopper:  # With `mma.sync`, a taller tile runs out of registers.
        return Int4Config(64, k=64, stages=5 if roomy else 4, wgmma=hopper)
    return Int4Config(128, k=64, wgmma=True, programs_per_sm=1)


def variants(rows: int, n: int, gpu: Gpu) -> list[Int4Config]:
    """The configs worth timing for a bucket and N outputs, the default first."""
    usual = default(rows, gpu)
    tiles = [
        usual,
        replace(usual, stages=usual.stages - 1),
        replace(usual, stages=usual.stages + 2),
        replace(usual, n=64),
        replace(usual, warps=8),
        replace(usual, k=64 if usual.k == 128 else 128),
    ]
    if rows > 32:
        tiles.append(replace(usual, m=128 if usual.m == 64 else 64))
    if _ceil_div(n, PADDING) % 2 == 0:  # A tile must not reach beyond the padding.
        tiles.append(replace(usual, n=256, warps=8))
    if gpu.capability == 90:
        tiles.append(replace(usual, wgmma=not usual.wgmma))
    found = [usual]
    found += [replace(tile, programs_per_sm=count) for tile in tiles for count in (0, 1, 2, 3, 4)]
    return list(dict.fromkeys(found))


def distinct(choices: list[Int4Config], rows: int, n: int, k: int, gpu: Gpu) -> list[Int4Config]:
    """The first of each set of configs that come to the same launch."""
    launches: dict[tuple[Int4Config, Grid], Int4Config] = {}
    for config in choices:
        launch = replace(config, programs_per_sm=0), grid(config, rows, n, k, gpu)
        launches.setdefault(launch, config)
    return list(launches.values())


def grid(config: Int4Config, rows: int, n: int, k: int, gpu: Gpu) -> Grid:
    """Split K so that the programs just fill the GPU, and all run at once."""
    n_tiles, m_tiles = _ceil_div(n, config.n), _ceil_div(rows, config.m)
    tiles, places = n_tiles * m_tiles, config.programs_per_sm * gpu.sm_count
    parts = max(places // tiles, 1)
    if tiles * parts < 0.75 * places:
        parts += 1
    all_steps = _ceil_div(k, config.k)
    steps = _ceil_div(all_steps, min(parts, _MOST_PARTS))
    return Grid(n_tiles, _ceil_div(all_steps, steps), m_tiles, steps)


def most_rows(n: int, k: int) -> int:
    """The largest batch for one launch: offsets are 32-bit, and a grid has 65,535 tiles of M."""
    return min((2**31 - 1) // (max(n, k) + PADDING) - 128, 2**20)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
