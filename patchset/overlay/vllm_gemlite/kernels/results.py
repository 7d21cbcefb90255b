"""Tuning results on disk. Each has its own file, replaced whole, so workers need no lock."""

import json
import logging
import os
import re
import uuid
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from vllm_gemlite.kernels import library, tiles
from vllm_gemlite.kernels.cards import Card
from vllm_gemlite.kernels.formats import Problem
from vllm_gemlite.kernels.tiles import Tile

FORMAT = 1

logger = logging.getLogger(f"vllm.{__name__}")


class Results:
    def __init__(self, root: Path, card: Card) -> None:
        import triton

        gpu = re.sub("[^a-z0-9]+", "-", f"{card.name.lower()} {card.processors}sm")
        self.folder = root / gpu / f"triton-{triton.__version__}" / f"gemlite-{library.version()}"
        self._warned = False

    def load(self, problem: Problem, rows: int, mode: str) -> Tile | None:
        """A file that is damaged, or holds a tile that we would not choose, counts as absent."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            document = json.loads(self._path(problem, rows, mode).read_bytes())
            tile = Tile(**document["tile"])
            whole = all(type(v) is int for key, v in asdict(tile).items() if key != "kernel")
            known = document["format"] == FORMAT and tile.kernel in tiles.kernels(problem, rows)
            if whole and known and tile == tiles.fit(tile, problem, rows):
                return tile
        return None

    def save(self, problem: Problem, rows: int, mode: str, tile: Tile) -> None:
        path = self._path(problem, rows, mode)
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps({"format": FORMAT, "tile": asdict(tile)}) + "\n")
            os.replace(draft, path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            if not self._warned:
                logger.warning("Cannot save gemlite's tuning, so it will be repeated: %s", error)
            self._warned = True

    def _path(self, problem: Problem, rows: int, mode: str) -> Path:
        return self.folder / f"{problem.name}-m{rows}-{mode}.json"
