"""Plan the checkpoint, write it, and try it on the loaders before it takes its name."""

from typing import Any

import torch
from tqdm import tqdm

from vllm_gemlite.export import (
    description,
    output,
    planning,
    report,
    source,
    tensors,
    transformers_loader,
    trials,
)
from vllm_gemlite.export.options import Options
from vllm_gemlite.export.planning import Planned
from vllm_gemlite.export.source import Source
from vllm_gemlite.export.transformers_loader import TransformersLoader


@torch.no_grad()
def run(options: Options) -> str:
    """Write the checkpoint, and return what to tell the user. Raises `ValueError` on bad input."""
    where = _device(options.device)
    folder = source.download(options.model, options.revision)
    document = source.read_config(folder)
    old = Source(folder)
    planned = planning.make(folder, old.blanks, options)
    jobs, dtype = planned.plan.jobs, planned.dtype
    transformers = TransformersLoader(old, dtype, options.trust_remote_code)
    document["quantization_config"] = described = _describe(old, planned, transformers)
    document["dtype"] = document["torch_dtype"] = str(dtype).removeprefix("torch.")
    method = described["quant_method"]

    weights = sum(blank.numel() for blank in old.blanks.values())
    with output.staged(options.out) as draft:
        old.copy_other_files(draft)
        with tqdm(desc="Quantizing", total=weights, unit=" weights", unit_scale=True) as bar:
            new = tensors.generate(old.files, old.read, jobs, where, dtype, bar.update)
            written = output.write_shards(new, draft, int(options.shard_size * 1e6))
        output.write_json(draft / "config.json", document)
        readers = trials.try_folder(draft, described, transformers, options)
        if problem := dict(readers)[trials.TRANSFORMERS]:
            document |= transformers_loader.refusal(problem, method, jobs, old)
            output.write_json(draft / "config.json", document)
    before = sum(blank.nbytes for blank in old.blanks.values())
    return report.render(report.Report(options.out, method, planned.plan, before, written, readers))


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
