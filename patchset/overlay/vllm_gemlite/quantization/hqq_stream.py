"""Turn an HQQ checkpoint's tensors into ones that vLLM can fuse and shard, as they are read."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch

from vllm_gemlite.kernels import packing
from vllm_gemlite.quantization import hqq_survey, names

_Read = TypeVar("_Read", bound=Callable[..., Any])
_Tensors = Iterator[tuple[str, torch.Tensor]]


def reading_hqq(get_all_weights: _Read) -> _Read:
    """For the default loader's method of that name."""

    @functools.wraps(get_all_weights)
    def read(loader: Any, model_config: Any, model: Any) -> Any:
        weights = get_all_weights(loader, model_config, model)
        if getattr(model_config, "quantization", None) != names.HQQ:
            return weights
        return convert(weights, hqq_survey.survey(model_config.model, model_config.revision))

    return cast(_Read, read)


def convert(weights: Iterable[tuple[str, Any]], layers: dict[str, hqq_survey.Layer]) -> _Tensors:
    waiting: dict[str, dict[str, Any]] = defaultdict(dict)
    for stored in weights:
        for name, value in hqq_survey.flatten(*stored):
            module, _, key = name.rpartition(".")
            if module not in layers or key == "bias":
                if value is not None:
                    yield name, value
            elif key in hqq_survey.REQUIRED:
                waiting[module][key] = value
                if len(waiting[module]) == len(hqq_survey.REQUIRED):
                    yield from _converted(module, waiting.pop(module), layers[module])


def _converted(module: str, state: dict[str, Any], layer: hqq_survey.Layer) -> _Tensors:
    """hqq has a row for each group. It cuts those in equal parts, and a byte has one of each."""
    outputs, inputs = map(int, state["shape"])
    if outputs * inputs != len(state["scale"]) * layer.group or inputs % layer.group:
        raise ValueError(
            f"Cannot load {module}: {len(state['scale'])} groups of {layer.group} "
            f"do not make {outputs} whole rows of {inputs}."
        )
    packed = state["W_q"].data.view(torch.uint8)
    parts = [packed >> shift & 2**layer.bits - 1 for shift in reversed(range(0, 8, layer.bits))]
    yield f"{module}.qweight", packing.pack(torch.cat(parts).view(outputs, inputs), layer.bits).T
    yield f"{module}.scales", state["scale"].view(outputs, -1).T
    yield f"{module}.qzeros", state["zero"].view(outputs, -1).T
