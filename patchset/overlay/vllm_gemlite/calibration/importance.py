"""How much each input of each matrix matters: its mean square on a little text."""

import re
from typing import NamedTuple

import torch

from vllm_gemlite.calibration import products
from vllm_gemlite.calibration.streaming import Read, StreamedModel

ROWS, LENGTH = 16, 64


class Importance(NamedTuple):
    matrices: dict[str, torch.Tensor]
    """By the checkpoint's name for the tensor."""
    experts: dict[str, torch.Tensor]
    """For the inputs that all the experts of a block share, by `block_of`."""


def block_of(name: str) -> str:
    """The number of the block to which a module or a tensor belongs."""
    return "".join(re.findall(r"\.(\d+)\.", name)[:1])


def measure(model: StreamedModel, read: Read, rows: torch.Tensor) -> Importance:
    sums: dict[tuple[str, ...], torch.Tensor] = {}
    stacks: set[tuple[str, ...]] = set()

    def add(inputs: torch.Tensor, weight: torch.Tensor) -> None:
        if sources := tuple(model.sources_of(weight)):
            sums[sources] = inputs.square().sum(0).cpu() + sums.get(sources, 0)
            if weight._base is not None and weight._base.dim() == 3:
                stacks.add(sources)

    products.observe(model, read, rows, add, lambda: None)
    importance = Importance({}, {})
    for sources, total in sums.items():
        if not total.isfinite().all():
            raise ArithmeticError("its activations are not finite")
        if sources in stacks:  # A block's first stack takes the tokens.
            importance.experts.setdefault(block_of(sources[0]), total)
        else:
            importance.matrices.update(dict.fromkeys(sources, total))
    return importance
