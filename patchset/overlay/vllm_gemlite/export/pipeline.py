"""Plan the checkpoint, write it, and try it on the loaders before it takes its name."""

from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from vllm_gemlite.calibration import texts
from vllm_gemlite.calibration.loss import Loss
from vllm_gemlite.export import (
    description,
    fitting,
    measuring,
    model_card,
    output,
    planning,
    report,
    source,
    tensors,
    transformers_loader,
    trials,
)
from vllm_gemlite.export.fitting import Fitted
from vllm_gemlite.export.options import Options
from vllm_gemlite.export.original import Original
from vllm_gemlite.export.planning import Planned
from vllm_gemlite.export.source import Source
from vllm_gemlite.export.transformers_loader import TransformersLoader
from vllm_gemlite.export.trials import Reader


@torch.no_grad()
def run(options: Options) -> str:
    """Write the checkpoint, and return what to tell the user. Raises `ValueError` on bad input."""
    where = _device(options.device)
    documents = texts.read(options.calibration) if options.calibration else None
    folder = source.download(options.model, options.revision)
    document = source.read_config(folder)
    old = Source(folder)
    planned = planning.make(folder, old.blanks, options)
    jobs, dtype = planned.plan.jobs, planned.dtype
    if documents and not any(job.stored.symmetric for job in jobs):
        raise ValueError("Only A16W4_INT4 takes --calibration.")
    original = Original(old, where, options.trust_remote_code)
    before = sum(blank.nbytes for blank in old.blanks.values())
    quantized = {matrix.source for job in jobs for matrix in job.matrices}
    unchanged = before - sum(old.blanks[name].nbytes for name in quantized)

    with output.staged(options.out) as draft:
        old.copy_other_files(draft)
        fitted = Fitted(draft)
        calibration = fitting.fit(original, jobs, dtype, documents, fitted)
        weights = sum(blank.numel() for blank in old.blanks.values())
        with tqdm(desc="Quantizing", total=weights, unit=" weights", unit_scale=True) as bar:
            new = tensors.generate(old.files, old.read, jobs, where, dtype, bar.update, fitted.pop)
            after = output.write_shards(new, draft, int(options.shard_size * 1e6))
        readers = _write_config(draft, document, old, planned, options)
        loss: Loss | str = "--no-measure was given"
        if options.measure:
            loss = measuring.measure(original, Source(draft), jobs)
        method = document["quantization_config"]["quant_method"]
        result = report.Report(
            options.out, method, planned.plan, before, after, unchanged, calibration, loss, readers
        )
        model_card.write(draft, folder, options, result)
    return report.render(result)


def _write_config(
    draft: Path, document: dict[str, Any], old: Source, planned: Planned, options: Options
) -> list[Reader]:
    """Complete the document and write it. Returns who can then read the folder."""
    transformers = TransformersLoader(old, planned.dtype, options.trust_remote_code)
    document["quantization_config"] = described = _describe(old, planned, transformers)
    document["dtype"] = document["torch_dtype"] = str(planned.dtype).removeprefix("torch.")
    output.write_json(draft / "config.json", document)
    readers = trials.try_folder(draft, described, transformers, options)
    if problem := dict(readers)[trials.TRANSFORMERS]:
        method = described["quant_method"]
        document |= transformers_loader.refusal(problem, method, planned.plan.jobs, old)
        output.write_json(draft / "config.json", document)
    return readers


def _describe(old: Source, planned: Planned, transformers: TransformersLoader) -> dict[str, Any]:
    matrices = [matrix for job in planned.plan.jobs for matrix in job.matrices]
    quantized = {matrix.source for matrix in matrices}
    unquantized = [
        name.removesuffix(".weight")
        for name, blank in old.blanks.items()
        if name.endswith(".weight") and blank.dim() == 2 and name not in quantized
    ]
    stored = planned.record.layers.values()
    naming = transformers.naming(module for layer in stored for module in layer.modules)
    return description.describe(planned.record, unquantized, naming.modules, naming.base_prefix)


def _device(name: str | None) -> torch.device:
    try:
        where = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=where).item()
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot compute on {name}: {error}") from error
    return where
