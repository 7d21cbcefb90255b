"""Plan the checkpoint, check that vLLM would load it, and only then write it."""

import json
import math
from pathlib import Path

import torch
from tqdm import tqdm
from vllm import EngineArgs, distributed
from vllm.config import VllmConfig, set_current_vllm_config

from vllm_gemlite.backend import memory, summary
from vllm_gemlite.export import description, output, plan, source, tensors, tracing
from vllm_gemlite.export.options import Options
from vllm_gemlite.export.plan import Plan
from vllm_gemlite.export.source import Source
from vllm_gemlite.layers import decisions
from vllm_gemlite.methods import saved
from vllm_gemlite.methods.presets import PresetConfig
from vllm_gemlite.methods.saved_record import Record


@torch.no_grad()
def run(options: Options) -> str:
    """Write the checkpoint, and return what to tell the user. Raises `ValueError` on bad input."""
    where = _device(options.device)
    old = Source(source.download(options.model, options.revision))
    document = _read_config(old.folder)
    config = _configure(old.folder, options)
    dtype = config.model_config.dtype
    assert isinstance(dtype, torch.dtype)
    planned, record = _plan(old, config, options)

    quantized = {each.source for job in planned.jobs for each in job.matrices}
    unquantized = [
        name.removesuffix(".weight")
        for name, blank in old.blanks.items()
        if name.endswith(".weight") and blank.dim() == 2 and name not in quantized
    ]
    document["quantization_config"] = described = description.describe(record, unquantized)
    document["dtype"] = document["torch_dtype"] = str(dtype).removeprefix("torch.")

    weights = sum(blank.numel() for blank in old.blanks.values())
    bar = tqdm(desc="Quantizing", total=weights, unit=" weights", unit_scale=True)
    with output.staged(options.out) as draft, bar:
        new = tensors.generate(old.files, old.read, planned.jobs, where, dtype, bar.update)
        written = output.write_shards(new, draft, int(options.shard_size * 1e6))
        old.copy_other_files(draft)
        output.write_json(draft / "config.json", document)
    before = sum(blank.nbytes for blank in old.blanks.values())
    return _report(options.out, described, planned, before, written)


def _device(name: str | None) -> torch.device:
    try:
        where = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=where).item()
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot compute on {name}: {error}") from error
    return where


def _read_config(folder: Path) -> dict[str, object]:
    try:
        document = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"Cannot read {folder / 'config.json'}: {error}") from error
    if document.get("quantization_config"):
        raise ValueError(f"{folder} is quantized already. Start from its 16-bit original.")
    return document


def _configure(folder: Path, options: Options) -> VllmConfig:
    """vLLM's config for serving the model with the preset on one rank, which this process joins."""
    arguments = EngineArgs(
        str(folder),
        quantization=options.preset,
        quantization_config=options.quantization_config or None,
        dtype=options.dtype,  # type: ignore[arg-type]
        trust_remote_code=options.trust_remote_code,
        config_format="hf",
        enforce_eager=True,
        skip_tokenizer_init=not any(folder.glob("tokenizer*")),
    )
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            store = torch.distributed.HashStore()  # type: ignore[attr-defined]
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        distributed.init_distributed_environment(1, 0, "env://", 0, "gloo")
        distributed.destroy_model_parallel()
        distributed.ensure_model_parallel_initialized(1, 1)
    return config


def _plan(old: Source, config: VllmConfig, options: Options) -> tuple[Plan, Record]:
    preset = config.quant_config
    assert isinstance(preset, PresetConfig)
    try:
        model = tracing.build(config, preset)
        copies = tracing.load(model, config, old.blanks.items())
    except Exception as error:  # This is the model's own code.
        raise ValueError(f"vLLM cannot load {options.model} here: {error!r}") from error
    preset.check_targets(model.modules())
    planned = plan.make(model, preset, copies, old.blanks)

    def record() -> Record:
        layers = {job.name: job.stored for job in planned.jobs}
        settings = options.preset, options.quantization_config, preset.skipped
        return Record(1, *settings, layers)

    problem = _rehearse(old, config, planned, record())
    if problem and (experts := [job for job in planned.jobs if job.stored.experts]):
        planned.jobs = [job for job in planned.jobs if not job.stored.experts]
        reason = "vLLM cannot load this model's experts from such a checkpoint"
        planned.at_load |= {job.name: reason for job in experts}
        problem = _rehearse(old, config, planned, record())
    if not planned.jobs:
        reasons = (
            summary.grouped((planned.at_load | planned.left).items()) or "it has no linear layers"
        )
        problem = f"no layer can be stored quantized ({reasons})"
    if problem:
        raise ValueError(
            f"Cannot write {options.model} as a checkpoint: {problem}. "
            f"Serve it with --quantization {options.preset.upper()}."
        )
    return planned, record()


def _rehearse(old: Source, config: VllmConfig, planned: Plan, record: Record) -> str | None:
    """Load the planned checkpoint on the meta device. Returns what went wrong, or None."""
    dtype = config.model_config.dtype
    assert isinstance(dtype, torch.dtype)
    new = tensors.generate(
        old.files, old.blanks.__getitem__, planned.jobs, torch.device("meta"), dtype
    )
    try:
        model = tracing.build(config, saved.SavedConfig(record))
        copies = tracing.load(model, config, saved.convert(new, record))
    except Exception as error:  # This is the model's own code.
        return f"vLLM would not load it ({error!r})"
    for layer, decision in decisions.among(model.modules()):
        for name, parameter in layer.named_parameters(recurse=False):
            if decision.name in record.layers and parameter.dim() > 1 and "shape" not in name:
                filled = (copy.target.size for copy in copies.get(parameter.untyped_storage(), []))
                if sum(map(math.prod, filled)) < parameter.numel():
                    return f"vLLM would not load the {name} of {decision.name}"
    return None


def _report(out: Path, described: dict[str, object], planned: Plan, before: int, after: int) -> str:
    lines = [
        f"Wrote {out}: {len(planned.jobs)} layers quantized, in the format "
        f"{described['quant_method']}. Weights: {memory.size(before)} before, "
        f"{memory.size(after)} now."
    ]
    if planned.at_load:
        lines.append(f"Left for load time: {summary.grouped(planned.at_load.items())}.")
    if planned.left:
        lines.append(f"Not quantized: {summary.grouped(planned.left.items())}.")
    if {job.stored.format for job in planned.jobs} & {"mxfp4.a16", "mxfp4.fp8"}:
        lines.append(
            "Stock vLLM rounds the activations of MXFP4 layers to 4 bits on Blackwell GPUs. "
            "There, give it --linear-backend marlin."
        )
    return "\n".join(lines)
