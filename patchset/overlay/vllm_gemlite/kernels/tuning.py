"""Choose a tile for each range of batch sizes, and compile all that a server can then launch."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch

from vllm_gemlite.kernels import launch, stopwatch, tables, tiles
from vllm_gemlite.kernels.cards import Card
from vllm_gemlite.kernels.formats import Operands, Problem
from vllm_gemlite.kernels.results import Results
from vllm_gemlite.kernels.tiles import Tile

Mode = Literal["off", "fast", "max"]

BUCKETS = (1, 4, 16, 32, 64, 128, 256, 1024, 4096)
"""A batch takes the tile of the first bucket that holds it, or of the last."""
_WORTHWHILE = 0.99
"""A search goes on while a step gains more than noise would."""


class NoTile(RuntimeError):
    """Not even the smallest tile compiles and fits the GPU."""


@dataclass
class Tuner:
    card: Card
    mode: Mode = "off"
    results: Results | None = None
    sources: Counter[str] = field(default_factory=Counter)
    """How many tiles came from where."""
    benchmarks: int = 0

    def choose(self, problem: Problem, operands: Operands, rows: int) -> Tile:
        """The tile for the bucket `rows`, compiled and launched in each of its variants."""
        trial = _Trial(problem, operands, rows, self.card)
        for source, tile in self._candidates(trial):
            if trial.runs(tile):
                if source == "tuned" and self.results:
                    self.results.save(problem, rows, self.mode, tile)
                self.sources[source] += 1
                self.benchmarks += len(trial.times)
                return tile
        raise NoTile(f"gemlite has no kernel that runs on the {self.card.name}: {trial.failure}")

    def _candidates(self, trial: "_Trial") -> Iterator[tuple[str, Tile]]:
        """The best first. Each is worked out only when those before it have failed."""
        problem, rows = trial.problem, trial.rows
        for mode in {"off": [], "fast": ["max", "fast"], "max": ["max"]}[self.mode]:
            if self.results and (saved := self.results.load(problem, rows, mode)):
                yield "saved", saved
        measured = tables.measured(problem, rows, self.card)
        guesses = tiles.guesses(problem, rows, self.card)
        if self.mode == "max":
            trial.search([*filter(None, [measured]), *guesses, *tables.candidates(problem, rows)])
        elif measured:
            yield "shipped", measured
        elif self.mode == "fast":
            trial.time(guesses)
        for tile in trial.ranking():
            yield "tuned", tile
        for tile in itertools.chain(guesses[:1], tiles.shrinking(guesses[0], problem, rows)):
            yield "guessed", tile


class _Trial:
    """Launches of one layer for one bucket."""

    def __init__(self, problem: Problem, operands: Operands, rows: int, card: Card) -> None:
        self.problem, self.operands, self.rows, self.card = problem, operands, rows, card
        self.times: dict[Tile, float] = {}
        self.failure: Exception | None = None

    def runs(self, tile: Tile) -> bool:
        """Triton refuses a kernel that needs more shared memory than the card has."""
        try:
            for rows in self._variants(tile):
                launch.multiply(self._input(rows), self.operands, self.problem, tile)
        except _unfit() as failure:
            self.failure = failure
            return False
        return True

    def time(self, candidates: list[Tile]) -> None:
        x = self._input(self.rows)
        for tile in candidates:
            if tile not in self.times:
                layer = functools.partial(launch.multiply, x, problem=self.problem, tile=tile)
                try:
                    self.times[tile] = stopwatch.seconds(layer, self._copies)
                except _unfit():
                    self.times[tile] = math.inf

    def search(self, candidates: list[Tile]) -> None:
        """Time the candidates, then go downhill from the best, one setting at a time."""
        self.time(candidates)
        best = math.inf
        while (ranking := self.ranking()) and self.times[ranking[0]] < _WORTHWHILE * best:
            best = self.times[ranking[0]]
            self.time(tiles.neighbours(ranking[0], self.problem, self.rows))

    def ranking(self) -> list[Tile]:
        usable = (tile for tile, seconds in self.times.items() if seconds < math.inf)
        return sorted(usable, key=self.times.__getitem__)

    def _variants(self, tile: Tile) -> list[int]:
        """The least batch size for each kernel that Triton compiles for this bucket."""
        if tile.is_gemv:
            return [min(self.rows, 2)]  # It is specialized for one row.
        # There is one with masks for the rows and, if a batch can fill its tiles, one without.
        return [1, tile.m] if self.rows >= tile.m else [1]

    def _input(self, rows: int) -> torch.Tensor:
        """Values without the global generator, whose state a seeded engine depends on."""
        device = self.operands.weight.device
        row = torch.linspace(-1, 1, self.problem.inputs, dtype=self.problem.dtype, device=device)
        return row.repeat(rows, 1)

    @functools.cached_property
    def _copies(self) -> list[Operands]:
        more = range(stopwatch.copies_needed(self.operands, self.card) - 1)
        weight = self.operands.weight
        return [self.operands, *(self.operands._replace(weight=weight.clone()) for _ in more)]


def _unfit() -> tuple[type[Exception], ...]:
    from triton.runtime.errors import OutOfResources, PTXASError

    return OutOfResources, PTXASError
