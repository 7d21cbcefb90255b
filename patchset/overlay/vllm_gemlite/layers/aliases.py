"""Find the weights that a model keeps a second reference to, or a view of, as it is built.

A preset's weight is only a placeholder then. Such a reference would never see its values.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.utils import _pytree as pytree


class Alias(NamedTuple):
    layer: Module
    placeholder: torch.Tensor
    """The layer's weight when the alias was made."""
    holder: Module
    attribute: str
    """The holder's attribute that is the alias, or a list or dictionary that has it."""

    def follow(self) -> None:
        """Point the alias at the weight that the layer has now."""
        weight = self.layer.get_parameter("weight")

        def replace(tensor: torch.Tensor) -> torch.Tensor:
            if tensor is self.placeholder:
                return weight
            if _storage(tensor) is not _storage(self.placeholder):
                return tensor
            view = weight.data.view(tensor.dtype)
            view = view.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            view.__class__, view.__dict__ = tensor.__class__, tensor.__dict__
            return view

        attributes = vars(self.holder)
        attributes[self.attribute] = pytree.tree_map_only(
            torch.Tensor, replace, attributes[self.attribute]
        )


def find(model: Module, layers: Iterable[Module]) -> Iterator[Alias]:
    """The aliases of these layers' weights among the attributes of the model's other modules."""
    owners = {_storage(layer.get_parameter("weight")): layer for layer in layers}
    owners.pop(None, None)  # A head that is tied has the embeddings' real weight.
    if not owners:
        return
    for holder in model.modules():
        for attribute, value in vars(holder).items():
            for tensor in _tensors(value):
                layer = owners.get(_storage(tensor))
                if layer is not None and layer is not holder:
                    yield Alias(layer, layer.get_parameter("weight"), holder, attribute)


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple) and value:
        yield from (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor))


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    if torch.nn.parameter.is_lazy(tensor) or not tensor.is_meta:
        return None
    return tensor.untyped_storage()
