"""Run the written checkpoint beside the original, on text that it was not fitted to."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from tqdm import tqdm

from vllm_gemlite.calibration import loss, texts
from vllm_gemlite.calibration.loss import Loss
from vllm_gemlite.calibration.streaming import Read
from vllm_gemlite.export.original import Original, Unrunnable
from vllm_gemlite.export.plan import Job
from vllm_gemlite.export.source import Source
from vllm_gemlite.formats import dequantizing
from vllm_gemlite.formats.catalog import FORMATS


def measure(original: Original, written: Source, jobs: Iterable[Job]) -> Loss | str:
    """The loss, or why it cannot be measured."""
    reads = original.source.read, as_original(original.source, written, jobs)
    try:
        with original.running():
            rows = original.rows(texts.read(texts.CHECK), loss.ROWS, loss.LENGTH)
            models = tqdm(reads, desc="Measuring", unit=" models")
            return loss.between(*(loss.logits_of(original.model, read, rows) for read in models))
    except Unrunnable as error:
        return str(error)


def as_original(old: Source, written: Source, jobs: Iterable[Job]) -> Read:
    """Reads the written checkpoint's numbers under the original's names, and in its shapes."""
    parts = defaultdict(list)
    for job in jobs:
        for matrix in job.matrices:
            parts[matrix.source].append((matrix, FORMATS[job.stored.format]))
    keys = defaultdict(list)
    for name in written.files:
        module, _, key = name.rpartition(".")
        keys[module].append(key)

    def read(name: str) -> torch.Tensor:
        if name not in parts:
            return written.read(name)
        whole = torch.full(old.blanks[name].shape, torch.nan)
        for matrix, format in parts[name]:
            tensors = {key: written.read(f"{matrix.module}.{key}") for key in keys[matrix.module]}
            if matrix.transposed and "weight" in tensors:
                tensors["weight"] = tensors["weight"].T
            matrix.view.select(whole).copy_(dequantizing.dequantize(tensors, format))
        return whole

    return read
