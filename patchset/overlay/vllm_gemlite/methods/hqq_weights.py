"""Turn an HQQ checkpoint's tensors into ones that vLLM can fuse and shard, as they are read."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import Any

import torch

from vllm_gemlite.formats import packing
from vllm_gemlite.methods import hqq_metadata

NAMES = ("qweight", "scales", "qzeros")

_Tensors = Generator[tuple[str, torch.Tensor], None, None]


def convert(
    weights: Iterable[tuple[str, object]], layers: dict[str, hqq_metadata.Layer]
) -> _Tensors:
    """The checkpoint's tensors, with those of each quantized layer in GPTQ's layout."""
    waiting: dict[str, dict[str, object]] = defaultdict(dict)
    for stored in weights:
        for name, value in hqq_metadata.flatten(*stored):
            module, _, key = name.rpartition(".")
            if module not in layers or key == "bias":
                if isinstance(value, torch.Tensor):
                    yield name, value
            elif key in hqq_metadata.REQUIRED:
                waiting[module][key] = value
                if len(waiting[module]) == len(hqq_metadata.REQUIRED):
                    yield from _converted(module, waiting.pop(module), layers[module])


def _converted(module: str, state: dict[str, Any], layer: hqq_metadata.Layer) -> _Tensors:
    """hqq has a row for each group. It cuts those in equal parts, and a byte has one of each."""
    outputs, inputs = map(int, state["shape"])
    if outputs * inputs != len(state["scale"]) * layer.group or inputs % layer.group:
        raise ValueError(
            f"Cannot load {module}: {len(state['scale'])} groups of {layer.group} "
            f"do not make {outputs} whole rows of {inputs}."
        )
    packed = state["W_q"].data.view(torch.uint8)
    parts = [packed >> shift & 2**layer.bits - 1 for shift in reversed(range(0, 8, layer.bits))]
    words = packing.pack(torch.cat(parts).view(outputs, inputs), layer.bits)
    for name, tensor in zip(NAMES, (words, state["scale"], state["zero"]), strict=True):
        yield f"{module}.{name}", tensor.view(outputs, -1).T
