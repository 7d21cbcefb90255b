"""Once a worker's models are loaded: say what gemlite took, and get its kernels ready."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.logger import init_logger

from vllm_gemlite.engine import ledger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM's log settings apply to loggers under its own name only.
logger = init_logger(f"vllm.{__name__}")

_Layers = list[tuple[torch.nn.Module, ledger.Entry]]


def start_gemlite(config: VllmConfig, device: torch.device | None) -> None:
    """This precedes the first forward pass, and with it torch.compile and graph capture."""
    from vllm.distributed import get_tensor_model_parallel_rank

    layers = ledger.drain()
    if not layers and config.kernel_config.linear_backend != "gemlite":
        return
    speaks = get_tensor_model_parallel_rank() == 0
    if speaks:
        logger.info("%s", summary([entry for _, entry in layers]))
    if any(entry.multiplier for _, entry in layers):
        _prepare(layers, config, device or torch.device("cpu"), speaks)


def summary(entries: list[ledger.Entry]) -> str:
    if not entries:
        return "gemlite took no layers: the model is not quantized. See --quantization."
    formats = Counter(entry.multiplier.format.name for entry in entries if entry.multiplier)
    others = defaultdict(list)
    for entry in entries:
        if not entry.multiplier:
            others[entry.reason or entry.otherwise].append(entry.name)
    line = f"gemlite took {formats.total()} of {len(entries)} layers"
    if formats:
        line += f" ({', '.join(f'{count} {name}' for name, count in formats.items())})"
    reasons = [
        f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {reason}"
        for reason, names in others.items()
    ]
    return f"{line}. Left to vLLM: {'; '.join(reasons)}." if reasons else f"{line}."


@torch.inference_mode()
def _prepare(layers: _Layers, config: VllmConfig, device: torch.device, speaks: bool) -> None:
    from tqdm.auto import tqdm

    from vllm_gemlite.kernels import cards, library, op, tuning
    from vllm_gemlite.kernels.formats import Operands, Problem
    from vllm_gemlite.kernels.results import Results

    card = cards.current()
    assert card is not None
    started, mode = time.monotonic(), config.kernel_config.gemlite_autotune
    tuner = tuning.Tuner(card, mode, Results(Path(envs.VLLM_CACHE_ROOT, "gemlite"), card))
    problems = {}
    for layer, entry in layers:
        if entry.multiplier:
            operands = entry.multiplier.operands(layer)
            dtype: Any = getattr(layer, "params_dtype", config.model_config.dtype)
            problems[Problem.of(entry.multiplier.format, dtype, operands)] = entry, operands
    with tqdm(
        desc=f"Preparing gemlite's kernels (autotune {mode})",
        total=len(problems) * len(tuning.BUCKETS),
        disable=not (speaks and config.load_config.use_tqdm_on_load),
    ) as bar:
        for problem, (entry, offloaded) in problems.items():
            operands = Operands._make(
                each if each is None else each.to(device) for each in offloaded
            )
            try:
                op.prepare(problem, operands, tuner, bar.update)
            except tuning.NoTile as error:
                raise entry.failure(error) from error
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if speaks:
        logger.info(
            "gemlite %s is ready after %.0f s and %d benchmarks. Tiles: %s.",
            library.gemlite().__version__,
            time.monotonic() - started,
            tuner.benchmarks,
            ", ".join(f"{count} {source}" for source, count in tuner.sources.items()),
        )
