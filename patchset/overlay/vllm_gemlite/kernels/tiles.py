"""A kernel with its configuration, and which ones suit a problem."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

from vllm_gemlite.kernels.cards import Card
from vllm_gemlite.kernels.formats import BLOCK, Problem, Scaling

GEMM = "GEMM"
GEMM_SPLITK = "GEMM_SPLITK"
GEMV_SPLITK = "GEMV_SPLITK"
GEMV_REVSPLITK = "GEMV_REVSPLITK"

_MAX_GEMV_ROWS = 4
_MAX_SPLIT_ROWS = 64


@dataclass(frozen=True)
class Tile:
    kernel: str
    m: int
    n: int
    k: int
    split: int = 1
    """How many programs share the sum over K."""
    order: int = 0
    """gemlite's `A_load_order`."""
    warps: int = 4
    stages: int = 1

    @classmethod
    def from_gemlite(cls, kernel: str, config: Mapping[str, Any]) -> "Tile":
        m, n, k = (config[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
        rest = [config[key] for key in ("A_load_order", "num_warps", "num_stages")]
        return cls(kernel, m, n, k, config.get("SPLIT_K", 1), *rest)

    @property
    def is_gemv(self) -> bool:
        return self.kernel in (GEMV_SPLITK, GEMV_REVSPLITK)

    def partial_sums(self, problem: Problem) -> int:
        """How many programs add to each element of the output."""
        if self.kernel == GEMV_REVSPLITK:
            return -(-problem.inputs // (2 * self.k))
        return self.split


def kernels(problem: Problem, rows: int) -> list[str]:
    """Those worth trying, the likeliest first."""
    if rows > _MAX_SPLIT_ROWS:
        return [GEMM, GEMM_SPLITK] if rows <= 2 * _MAX_SPLIT_ROWS else [GEMM]
    if rows > _MAX_GEMV_ROWS or problem.format.microscaled_group:
        return [GEMM_SPLITK]
    gemv = GEMV_REVSPLITK if problem.format.packed_integers else GEMV_SPLITK
    return [gemv, GEMM_SPLITK] if rows == 1 else [GEMM_SPLITK, gemv]


def fit(tile: Tile, problem: Problem, rows: int) -> Tile:
    """The nearest tile that the kernel can compile and gets right, whatever numbers are given."""
    format = problem.format
    longest_n, longest_k = _ceil2(problem.outputs), _ceil2(problem.inputs)
    if format.scaling is Scaling.BLOCKS:
        longest_n, longest_k = min(longest_n, BLOCK), min(longest_k, BLOCK)
    elif format.packed_integers and problem.group < problem.inputs:
        # A tile that spans groups is right too, but loads a scale for every weight.
        longest_k = problem.group & -problem.group
    if tile.kernel == GEMV_REVSPLITK:
        longest_k //= 2  # Each program takes two tiles.
    if tile.is_gemv:
        m, shortest_n, shortest_k = 1, 1, max(8, format.per_word)
    else:  # The least that tensor cores take.
        m, shortest_n = _within(tile.m, 16, _ceil2(rows)), 16
        shortest_k = 64 if format.microscaled_group else 32
    k = _within(tile.k, shortest_k, longest_k)
    most_splits = min(16, _ceil2(-(-problem.inputs // k))) if tile.kernel == GEMM_SPLITK else 1
    return Tile(
        tile.kernel,
        m,
        _within(tile.n, shortest_n, longest_n),
        k,
        _within(tile.split, 1, most_splits),
        min(max(tile.order, 0), 1 if tile.kernel == GEMV_REVSPLITK else 3),
        _within(tile.warps, 1, 8),
        min(max(tile.stages, 1), 5),
    )


def guesses(problem: Problem, rows: int, card: Card) -> list[Tile]:
    """A few good tiles, the likeliest first. They follow what wins most in gemlite's tables."""
    found = [
        fit(tile, problem, rows)
        for kernel in kernels(problem, rows)
        for tile in _guesses(kernel, problem, rows, card)
    ]
    return list(dict.fromkeys(found))


def _guesses(kernel: str, problem: Problem, rows: int, card: Card) -> list[Tile]:
    if kernel == GEMV_REVSPLITK:
        sizes = (128, 32, 1), (64, 16, 1), (256, 32, 2)
        return [Tile(kernel, 1, n, k, warps=warps) for n, k, warps in sizes]
    if kernel == GEMV_SPLITK:
        sizes = (2, 1024, 4), (8, 1024, 4), (16, 256, 8)
        return [Tile(kernel, 1, n, k, warps=warps) for n, k, warps in sizes]
    packed = problem.format.packed_integers
    if kernel == GEMM:
        m = 64 if rows <= 256 else 128
        if packed:
            return [Tile(GEMM, m, 64, 64), Tile(GEMM, 64, 128, 64), Tile(GEMM, 128, 128, 32, 1, 2)]
        sizes = (m, 128, 128), (128, 128, 64), (64, 64, 256)
        return [Tile(GEMM, *size, stages=3) for size in sizes]

    def filling(n: int, k: int, waves: int, stages: int) -> Tile:
        """Split K until there are that many programs for each processor."""
        split = waves * card.processors * n // problem.outputs
        return Tile(kernel, min(rows, 64), n, k, split, stages=stages)

    if packed:
        return [filling(64, 64, 4, 1), filling(128, 64, 2, 1), filling(64, 128, 2, 3)]
    return [filling(32, 256, 0, 4), filling(64, 256, 1, 3), filling(128, 128, 2, 3)]


def shrinking(tile: Tile, problem: Problem, rows: int) -> Iterator[Tile]:
    """Tiles that need ever less shared memory: first fewer stages, then halved sides."""
    while True:
        options = [replace(tile, stages=tile.stages - 1)]
        for axis in sorted("mnk", key=lambda axis: -getattr(tile, axis)):
            options.append(_scaled(tile, axis, 0.5))
        fitted = (fit(option, problem, rows) for option in options)
        if (smaller := next((each for each in fitted if each != tile), None)) is None:
            return
        yield (tile := smaller)


def neighbours(tile: Tile, problem: Problem, rows: int) -> list[Tile]:
    """Those that differ by one step in one setting."""
    axes = "m", "n", "k", "split", "warps"
    steps = [_scaled(tile, axis, factor) for axis in axes for factor in (0.5, 2)]
    steps += [replace(tile, stages=tile.stages + step) for step in (-1, 1)]
    steps.append(replace(tile, order=0 if tile.order else 2))
    return sorted({fit(step, problem, rows) for step in steps} - {tile}, key=astuple)


def _scaled(tile: Tile, setting: str, factor: float) -> Tile:
    change: dict[str, Any] = {setting: int(getattr(tile, setting) * factor)}
    return replace(tile, **change)


def _ceil2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _within(number: int, least: int, most: int) -> int:
    """A power of two. The lower limit wins."""
    return max(least, min(_ceil2(number), most))
