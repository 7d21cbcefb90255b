"""The configs that gemlite ships: measured ones for some GPUs, and its candidates for any."""

import ast
import functools
import json
import math
import re

from vllm_gemlite.gemm.device import Gpu
from vllm_gemlite.gemm.gemlite import api, configs, launch
from vllm_gemlite.gemm.gemlite.configs import LaunchConfig
from vllm_gemlite.gemm.gemlite.problem import Problem

_SAME_CHIP = {"a800": "a100", "gh200": "h100", "h200": "h100", "h800": "h100"}
_FARTHEST_SHAPE = 8
"""An entry says little about a layer with that many times more, or fewer, inputs or outputs."""
_LARGE_BATCH = 256
"""From here on the same configs win."""

_Entry = tuple[tuple[int, ...], LaunchConfig]


def table_for(gpu: Gpu) -> str | None:
    """The name of gemlite's table for a GPU. Whole words must match: an A1000 is no A100."""
    words = [_SAME_CHIP.get(word, word) for word in re.findall("[a-z0-9]+", gpu.name.lower())]
    tables = sorted(path.stem for path in api.FOLDER.glob("configs/*.json"))
    return next((table for table in tables if f"_{table}_" in f"_{'_'.join(words)}_"), None)


def nearest_config(problem: Problem, rows: int, gpu: Gpu) -> LaunchConfig | None:
    """The GPU's entry for this format that is nearest in batch size and shape."""
    kernels = configs.kernels(problem, rows)
    kind = problem.format.per_word, launch.type_id(problem)
    ranked = []
    for (m, n, k, group, per_word, type_id), config in _entries(table_for(gpu)):
        if (per_word, type_id) == kind and config.kernel in kernels:
            shape = _distance(n, problem.n), _distance(k, problem.k)
            alike = _distance(m, rows) <= 2 or min(m, rows) >= _LARGE_BATCH
            if alike and max(shape) <= math.log2(_FARTHEST_SHAPE):
                distance = 2 * _distance(m, rows) + sum(shape)
                rank = distance, _distance(group, problem.group), kernels.index(config.kernel)
                ranked.append((rank, config))
    if not ranked:
        return None
    return configs.clamp_to_problem(min(ranked, key=lambda pair: pair[0])[1], problem, rows)


def candidates(problem: Problem, rows: int) -> list[LaunchConfig]:
    """The configs that gemlite itself would benchmark."""
    return [
        configs.clamp_to_problem(
            LaunchConfig.from_gemlite(kernel, config.all_kwargs()), problem, rows
        )
        for kernel in configs.kernels(problem, rows)
        for config in launch.autotuner(kernel, problem.format).configs
    ]


@functools.cache
def _entries(table: str | None) -> list[_Entry]:
    if table is None:
        return []
    document = json.loads((api.FOLDER / "configs" / f"{table}.json").read_bytes())
    return [
        (ast.literal_eval(key), LaunchConfig.from_gemlite(kernel, fields))
        for kernel, entries in document.items()
        for key, fields in entries.items()
    ]


def _distance(one: int, other: int) -> float:
    return abs(math.log2(one / other))
