"""Which tiles have their sum over K split among programs, so that a launch fills the GPU."""

from typing import NamedTuple

_MOST_PARTS = 16


class Tiling(NamedTuple):
    tiles: int
    steps: int
    """Over all of K."""


class Grid(NamedTuple):
    programs: int
    split_tiles: int
    """The first so many tiles have a program for each part of K. The others have one."""
    parts: int
    steps: int
    """In each part. The last may have fewer."""


def plan(tiling: Tiling, sms: int, wanted: int, resident: int) -> Grid:
    """An SM needs `wanted` programs to keep busy, and can hold `resident`.

    If there are too few tiles, all are split. If there are a few too many for a whole number of
    waves, those few are split. Their short programs go first, so the last wave is a full one.
    """
    tiles, wanted = tiling.tiles, min(wanted, resident)
    if wanted == 0:
        return _split(tiling, 0, 1)
    if tiles <= max(sms, wanted * sms // 2):
        return _split(tiling, tiles, wanted * sms // tiles)
    wave = resident * sms
    if tiles <= wave:  # All run at once, and what counts is that each SM has as many.
        wave = sms
    left_over = tiles % wave
    return _split(tiling, left_over, wave // max(left_over, 1))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _split(tiling: Tiling, split_tiles: int, most_parts: int) -> Grid:
    steps = ceil_div(tiling.steps, min(most_parts, _MOST_PARTS))
    parts = ceil_div(tiling.steps, steps)
    if split_tiles == 0 or parts == 1:
        return Grid(tiling.tiles, 0, 1, tiling.steps)
    return Grid(tiling.tiles + split_tiles * (parts - 1), split_tiles, parts, steps)
