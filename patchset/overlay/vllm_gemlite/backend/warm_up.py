"""Tune, compile and check every kernel that a worker's layers can launch."""

import functools
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn import Module
from tqdm.auto import tqdm
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_gemlite.backend import time_limit
from vllm_gemlite.formats import int4
from vllm_gemlite.formats.catalog import FORMATS, Operands
from vllm_gemlite.gemm import device
from vllm_gemlite.gemm.deadline import Deadline
from vllm_gemlite.gemm.gemlite import op as gemlite_op
from vllm_gemlite.gemm.gemlite import tuning as gemlite_tuning
from vllm_gemlite.gemm.gemlite.problem import Problem
from vllm_gemlite.gemm.int4 import configs, counters, self_check
from vllm_gemlite.gemm.int4 import op as int4_op
from vllm_gemlite.gemm.int4.configs import Int4Problem
from vllm_gemlite.gemm.int4.tuning import Int4Tuner
from vllm_gemlite.gemm.tuning_cache import TuningCache
from vllm_gemlite.layers import decisions
from vllm_gemlite.layers.decisions import kernel_of
from vllm_gemlite.layers.shape import Layer
from vllm_gemlite.linear.repacking import RepackingBase

logger = init_logger(f"vllm.{__name__}")


@torch.no_grad()
def prepare(
    layers: Sequence[Module], config: VllmConfig, where: torch.device, is_rank_zero: bool
) -> str | None:
    """Get the kernels ready. Returns a line on what that took, or None if no layer is ours."""
    ours = [layer for layer in layers if kernel_of(layer)]
    if not ours:
        return None
    started, gpu, options = time.monotonic(), device.require(), config.kernel_config
    cache = TuningCache(Path(envs.VLLM_CACHE_ROOT, "gemlite"), gpu)
    limit = time_limit.shortest(config.parallel_config)
    deadline = limit.deadline() if limit else Deadline()
    int4_tuner = Int4Tuner(gpu, options.gemlite_autotune, cache, options.gemlite_pdl, deadline)
    tuner = gemlite_tuning.Tuner(gpu, options.gemlite_autotune, cache, deadline)
    with tqdm(
        desc=f"Preparing gemlite's kernels (autotune {options.gemlite_autotune})",
        total=0,
        disable=not (is_rank_zero and config.load_config.use_tqdm_on_load),
    ) as bar:
        failed = _prepare_int4(ours, where, int4_tuner, bar)
        _prepare_gemlite(ours, where, tuner, bar)
    for problem, alike in failed.items():
        _check_stand_in(problem, where, alike[0])
    if int4_tuner.faults:
        _warn(int4_tuner.faults, sum(map(len, failed.values())))
    if limit and deadline.was_missed:
        logger.warning(
            "gemlite stopped tuning early, since other processes wait only %d s for this one. "
            "The next start goes on from here. To tune all at once, raise %s.",
            *limit,
        )
    if where.type == "cuda":
        torch.cuda.empty_cache()
    sources = int4_tuner.sources + tuner.sources
    return (
        f"gemlite is ready after {time.monotonic() - started:.0f} s and "
        f"{int4_tuner.benchmarks + tuner.benchmarks} benchmarks. "
        f"Tiles: {', '.join(f'{count} {source}' for source, count in sources.items())}."
    )


def _prepare_int4(
    layers: list[Module], where: torch.device, tuner: Int4Tuner, bar: tqdm
) -> dict[Int4Problem, list[Module]]:
    """Returns the layers for which the kernel failed. They now belong to gemlite's kernels."""
    problems = defaultdict(list)
    for layer in layers:
        kernel = kernel_of(layer)
        if kernel and (weights := kernel.int4_weights(layer)):
            problems[Int4Problem.of(weights)].append(layer)
    bar.total += len(problems) * len(configs.BUCKETS)
    counters.reset()
    failed = {}
    for problem, alike in problems.items():
        done = bar.n + len(configs.BUCKETS)
        if not int4_op.prepare(problem, where, tuner, bar.update):
            failed[problem] = alike
            bar.update(done - bar.n)
            for layer in alike:
                kernel = kernel_of(layer)
                assert isinstance(kernel, RepackingBase)
                kernel.switch_to_gemlite(layer)
    return failed


def _prepare_gemlite(
    layers: list[Module], where: torch.device, tuner: gemlite_tuning.Tuner, bar: tqdm
) -> None:
    problems: dict[Problem, tuple[Module, Operands]] = {}
    for layer in layers:
        kernel = kernel_of(layer)
        if kernel and kernel.int4_weights(layer) is None:
            assert isinstance(layer, Layer)
            operands = kernel.operands(layer)
            problems[Problem.of(kernel.format, layer.params_dtype, operands)] = layer, operands
    bar.total += len(problems) * len(gemlite_tuning.BUCKETS)
    for problem, (layer, maybe_offloaded) in problems.items():
        try:
            gemlite_op.prepare(problem, maybe_offloaded.to(where), tuner, bar.update)
        except gemlite_tuning.NoConfig as error:
            raise _load_error(layer, error) from error


def _check_stand_in(problem: Int4Problem, where: torch.device, layer: Module) -> None:
    """Hold gemlite's kernels to the check that the int4 kernel failed."""
    sample = self_check.Sample(problem, where)
    operands, format = int4.unrepack(sample.weights), FORMATS["uint4.a16"].name
    layer_op = functools.partial(gemlite_op.linear, operands=operands, format=format)
    try:
        for rows in 1, 15, self_check.MOST_ROWS:  # One for each of its kernels.
            sample.check(lambda x, bias: layer_op(x, bias=bias), rows, atomic_sums=True)
    except self_check.Disagreement as error:
        cause = f"the int4 kernel failed its check on this GPU, and gemlite's are {error}."
        raise _load_error(layer, cause) from error


def _warn(faults: list[str], moved: int) -> None:
    outcome = "It uses other settings, which pass"
    if moved:
        outcome = f"gemlite's own kernels pass, and take over {moved} layers"
    more = f" and {len(faults) - 1} more" if len(faults) > 1 else ""
    logger.warning(
        "The int4 kernel failed its check on this GPU (%s%s). %s. "
        "To do without the int4 kernel, pass --gemlite-kernels gemlite.",
        faults[0],
        more,
        outcome,
    )


def _load_error(layer: Module, cause: object) -> ValueError:
    decision = decisions.find(layer)
    assert decision is not None
    return decision.error(cause)
