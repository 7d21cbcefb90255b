"""Fit the default's matrices to a text. The results wait on disk, so memory does not grow."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load, save
from tqdm import tqdm

from vllm_gemlite.calibration import sequential, texts
from vllm_gemlite.calibration.sequential import Fitting, Wanted
from vllm_gemlite.export.original import Original, Unrunnable
from vllm_gemlite.export.plan import Job
from vllm_gemlite.formats.integer_zeros import PackedIntegers


class Calibration(NamedTuple):
    """How it went."""

    tokens: int
    alone: list[str]
    """The matrices that were searched alone."""
    cause: str


class Fitted:
    """The matrices that are done, by their modules' names."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.files: dict[str, Path] = {}

    def put(self, module: str, packed: PackedIntegers) -> None:
        path = self.scratch / f".fitted-{len(self.files)}"
        path.write_bytes(save({"words": packed.words, "scales": packed.scales.contiguous()}))
        self.files[module] = path

    def pop(self, module: str) -> PackedIntegers | None:
        path = self.files.pop(module, None)
        if path is None:
            return None
        tensors = load(path.read_bytes())
        path.unlink()
        return PackedIntegers(tensors["words"], tensors["scales"], None)


def fit(
    original: Original,
    jobs: Iterable[Job],
    dtype: torch.dtype,
    documents: list[texts.Document] | None,
    fitted: Fitted,
) -> Calibration | None:
    """`documents` are the user's own, if any. Returns None if no layer is to be fitted."""
    wanted = [
        Wanted(matrix.module, matrix.source, matrix.view.select, job.stored.group)
        for job in jobs
        if job.stored.symmetric
        for matrix in job.matrices
    ]
    if not wanted:
        return None
    tokens, cause = 0, "the text never reached them"
    total = len(wanted)
    try:
        with original.running(), tqdm(desc="Calibrating", total=total, unit=" matrices") as bar:

            def keep(module: str, packed: PackedIntegers) -> None:
                fitted.put(module, packed)
                bar.update()

            text = documents or texts.read(texts.CALIBRATION)
            rows = original.rows(text, sequential.ROWS, sequential.LENGTH)
            Fitting(original.model, original.source.read, wanted, dtype, keep).run(rows)
            tokens = rows.numel()
    except Unrunnable as error:
        if documents:
            raise ValueError(f"Cannot use --calibration: {error}.") from error
        cause = str(error)
    alone = [matrix.name for matrix in wanted if matrix.name not in fitted.files]
    return Calibration(tokens, alone, cause)
