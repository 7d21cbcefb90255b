"""Plan a checkpoint that vLLM would load, before any weight is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from vllm.config import VllmConfig

from vllm_gemlite.backend import summary
from vllm_gemlite.export import plan, source, tensors, tracing, trials
from vllm_gemlite.export.options import Options
from vllm_gemlite.export.plan import Plan
from vllm_gemlite.methods.presets import PresetConfig
from vllm_gemlite.methods.saved_record import FORMAT, Record


class Planned(NamedTuple):
    plan: Plan
    record: Record
    dtype: torch.dtype
    blanks: dict[str, torch.Tensor]
    """The new checkpoint's tensors, with matrices on the meta device."""


def make(folder: Path, blanks: dict[str, torch.Tensor], options: Options) -> Planned:
    """`blanks` are the original's. Raises `ValueError` if no such checkpoint can be written."""
    source.check_unquantized(folder, blanks)
    preset_name = options.preset.partition(":")[0]
    config = tracing.configure(folder, options, preset_name)
    preset, dtype = config.quant_config, config.model_config.dtype
    assert isinstance(preset, PresetConfig)
    assert isinstance(dtype, torch.dtype)
    preset.choose(options.preset, for_checkpoint=True)
    preset.learn_names(blanks)
    layers = _trace(blanks, config, preset, options)

    def rehearse() -> tuple[Planned, str | None]:
        stored = {job.name: job.stored for job in layers.jobs}
        record = Record(FORMAT, options.preset, options.quantization_config, preset.skipped, stored)
        meta = torch.device("meta")
        new = dict(tensors.generate(blanks, blanks.__getitem__, layers.jobs, meta, dtype))
        problem = trials.try_this_wheel(config, record, new, with_side_files=not options.dry_run)
        return Planned(layers, record, dtype, new), problem

    planned, problem = rehearse()
    if problem and (experts := [job for job in layers.jobs if job.stored.experts]):
        layers.jobs = [job for job in layers.jobs if not job.stored.experts]
        reason = "vLLM cannot load this model's experts from such a checkpoint"
        layers.at_load |= {job.name: reason for job in experts}
        planned, problem = rehearse()
    if problem:
        problem = f"vLLM would not load it ({problem})"
    if not layers.jobs:
        reasons = summary.grouped((layers.at_load | layers.left).items())
        problem = f"no layer can be stored quantized ({reasons or 'it has no linear layers'})"
    if problem:
        raise ValueError(
            f"Cannot write {options.model} as a checkpoint: {problem}. "
            f"Serve it with --quantization {preset_name.upper()}."
        )
    return planned


def _trace(
    blanks: Mapping[str, torch.Tensor], config: VllmConfig, preset: PresetConfig, options: Options
) -> Plan:
    try:
        model = tracing.build(config, preset)
        copies = tracing.load(model, config, blanks.items(), with_side_files=not options.dry_run)
    except Exception as error:  # This is the model's own code.
        raise ValueError(f"vLLM cannot load {options.model}. {trials.cause(error)}") from error
    preset.check_patterns(model.modules())
    return plan.make(model, preset, copies, blanks)
