"""What became of each layer of the models that are loading."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from torch.nn import Module

    from vllm_gemlite.linear.multiplier import Multiplier


@dataclass
class Entry:
    name: str
    multiplier: Multiplier | None = None
    """Set if gemlite took the layer."""
    reason: str | None = None
    """Why it did not."""
    otherwise: str = ""
    """The reason, if none of gemlite's kernels was asked."""
    arrived: dict[str, bool] = field(default_factory=dict)
    """For each parameter, whether the checkpoint has supplied it."""
    loaders: dict[str, Callable[[], object]] = field(default_factory=dict)
    """Weak references to the loaders that note it. They hold the layer, and we must not."""
    weight_only: bool = False
    """Set if the checkpoint is known to leave activations in 16 bits."""
    widths: list[int] = field(default_factory=list)
    """The outputs of each matrix in a fused layer."""

    def failure(self, cause: object) -> ValueError:
        return ValueError(f"Cannot load {self.name}: {cause}")


entries: WeakKeyDictionary[Module, Entry] = WeakKeyDictionary()
_building: ContextVar[Entry | None] = ContextVar("building", default=None)


def of(layer: Module) -> Entry:
    return entries.setdefault(layer, Entry(getattr(layer, "prefix", "") or type(layer).__name__))


def being_built() -> Entry | None:
    """vLLM chooses a kernel without saying for which layer."""
    return _building.get()


@contextmanager
def building(entry: Entry) -> Iterator[None]:
    """A refusal from within gains the layer's name, and gemlite's reason for declining it."""
    token = _building.set(entry)
    try:
        yield
    except ValueError as refusal:
        declined = f"{entry.reason}. " if entry.reason and entry.reason not in str(refusal) else ""
        raise entry.failure(f"{declined}{refusal}") from refusal
    finally:
        _building.reset(token)


def drain() -> list[tuple[Module, Entry]]:
    items = list(entries.items())
    entries.clear()
    return items
