"""The tiles that gemlite ships: measured ones for some cards, and its candidates for any."""

import ast
import functools
import json
import math
import re

from vllm_gemlite.kernels import launch, library, tiles
from vllm_gemlite.kernels.cards import Card
from vllm_gemlite.kernels.formats import Problem
from vllm_gemlite.kernels.tiles import Tile

_SAME_CHIP = {"a800": "a100", "gh200": "h100", "h200": "h100", "h800": "h100"}
_FARTHEST_SHAPE = 8
"""An entry says little about a layer with that many times more, or fewer, inputs or outputs."""
_LARGE_BATCH = 256
"""From here on the same tiles win."""

_Entry = tuple[tuple[int, ...], Tile]


def name(card: Card) -> str | None:
    """Whole words must match: an RTX A1000 is no A100."""
    words = [_SAME_CHIP.get(word, word) for word in re.findall("[a-z0-9]+", card.name.lower())]
    tables = sorted(path.stem for path in library.FOLDER.glob("configs/*.json"))
    return next((table for table in tables if f"_{table}_" in f"_{'_'.join(words)}_"), None)


def measured(problem: Problem, rows: int, card: Card) -> Tile | None:
    """The card's entry for this format that is nearest in batch size and shape."""
    kernels = tiles.kernels(problem, rows)
    kind = problem.format.per_word, launch.type_id(problem)
    ranked = []
    for (m, n, k, group, per_word, type_id), tile in _entries(name(card)):
        if (per_word, type_id) == kind and tile.kernel in kernels:
            shape = _distance(n, problem.outputs), _distance(k, problem.inputs)
            alike = _distance(m, rows) <= 2 or min(m, rows) >= _LARGE_BATCH
            if alike and max(shape) <= math.log2(_FARTHEST_SHAPE):
                distance = 2 * _distance(m, rows) + sum(shape)
                rank = distance, _distance(group, problem.group), kernels.index(tile.kernel)
                ranked.append((rank, tile))
    return tiles.fit(min(ranked, key=lambda pair: pair[0])[1], problem, rows) if ranked else None


def candidates(problem: Problem, rows: int) -> list[Tile]:
    """What gemlite itself would benchmark."""
    return [
        tiles.fit(Tile.from_gemlite(kernel, config.all_kwargs()), problem, rows)
        for kernel in tiles.kernels(problem, rows)
        for config in launch.tuner(kernel, problem.format).configs
    ]


@functools.cache
def _entries(table: str | None) -> list[_Entry]:
    if table is None:
        return []
    document = json.loads((library.FOLDER / "configs" / f"{table}.json").read_bytes())
    return [
        (ast.literal_eval(key), Tile.from_gemlite(kernel, config))
        for kernel, configs in document.items()
        for key, config in configs.items()
    ]


def _distance(one: int, other: int) -> float:
    return abs(math.log2(one / other))
