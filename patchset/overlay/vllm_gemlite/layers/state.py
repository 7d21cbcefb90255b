"""What became of a layer. The record is an attribute of the layer, and lives as long."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

_ATTRIBUTE = "gemlite_state"


class Declined(Exception):
    """A preset leaves this layer, for the reason given."""


@dataclass
class LayerState:
    name: str
    fallback_reason: str | None = None
    """Why the layer was left to vLLM."""
    target: str | None = None
    """The pattern of `quantization_config.targets` that chose its format."""
    method: object = None
    """The quantization method that created its weights. A model may then give it another."""
    experts: tuple[str, str] | None = None
    """For experts that a preset quantized: their format, and vLLM's kernel."""
    arrived: dict[str, bool] = field(default_factory=dict)
    """For each parameter that the first load must supply, whether it has."""
    weight_loader: Callable[..., object] | None = None
    """The loader that notes what arrives."""

    def load_error(self, cause: object) -> ValueError:
        """An error that names the layer."""
        return ValueError(f"Cannot load {self.name}: {cause}")

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Add the layer's name to a `ValueError` from within, and why gemlite declined it."""
        try:
            yield
        except ValueError as refusal:
            if self.fallback_reason and self.fallback_reason not in str(refusal):
                raise self.load_error(f"{self.fallback_reason}. {refusal}") from refusal
            raise self.load_error(refusal) from refusal


def attach(layer: torch.nn.Module, state: LayerState) -> None:
    vars(layer)[_ATTRIBUTE] = state


def record_fallback(layer: torch.nn.Module, reason: str) -> None:
    """Keep the reason for the start-up line."""
    own = find(layer)
    if own is not None:
        own.fallback_reason = reason


def find(layer: torch.nn.Module) -> LayerState | None:
    """The layer's state. It has none unless gemlite was asked for, or took it."""
    return vars(layer).get(_ATTRIBUTE)
