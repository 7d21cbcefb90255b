"""Watch a model multiply by its matrices, whatever kind of module holds them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_gemlite.calibration.streaming import Read, StreamedModel

Observer = Callable[[torch.Tensor, torch.Tensor], None]
"""Gets the inputs, tokens by K, and the matrix, N by K. It may change the matrix in place."""

_PRODUCTS: dict[object, tuple[int, bool]] = {  # The inputs' place, and if the matrix is K by N.
    torch.nn.functional.linear: (0, False),
    torch.addmm: (1, True),
    torch.mm: (0, True),
    torch.matmul: (0, True),
    torch.Tensor.matmul: (0, True),
    torch.Tensor.__matmul__: (0, True),
}


def observe(
    model: StreamedModel,
    read: Read,
    rows: torch.Tensor,
    observer: Observer,
    after_block: Callable[[], object],
) -> None:
    """Run the model on the rows of tokens, up to its logits, which would take gigabytes."""

    def stop(head: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        raise _AtLogits(args[0].flatten(0, -2), head.get_parameter("weight"))

    with model.reading(read, after_block), ExitStack() as stack:
        if head := model.model.get_output_embeddings():
            stack.enter_context(head.register_forward_pre_hook(stop))
        try:
            with _Products(observer):
                model.model(rows.to(model.device), use_cache=False)
        except _AtLogits as reached:
            observer(*reached.args)


class _AtLogits(Exception):
    """Ends a forward pass, with the inputs and the matrix of the head."""


class _Products(TorchFunctionMode):
    """Calls the observer before each product of some inputs with a matrix."""

    def __init__(self, observe: Observer) -> None:
        super().__init__()
        self.observe = observe

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in _PRODUCTS:
            place, transposed = _PRODUCTS[func]
            if len(args) > place + 1 and args[place + 1].dim() == 2:
                inputs, matrix = args[place : place + 2]
                self.observe(
                    torch.atleast_2d(inputs).flatten(0, -2), matrix.T if transposed else matrix
                )
        return func(*args, **kwargs or {})
