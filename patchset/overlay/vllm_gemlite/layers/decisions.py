"""The one record of what becomes of a layer, and why. It is an attribute of the layer.

The start-up line, `quantize` and the errors all read it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch.nn import Module

    from vllm_gemlite.formats.catalog import Format, Operands
    from vllm_gemlite.formats.int4 import Int4Weights

NO_EXPERTS = "gemlite has no kernels for mixtures of experts"

_ATTRIBUTE = "gemlite_decision"
_current: ContextVar[Deciding | None] = ContextVar("deciding", default=None)


class Declined(Exception):
    """A layer cannot have what was asked for. The text is the cause alone."""


class Kernel(Protocol):
    """What the record's readers ask of a kernel of ours, a `linear.base.GemLiteLinearBase`."""

    format: Format

    def operands(self, layer: Module) -> Operands: ...
    def int4_weights(self, layer: Module) -> Int4Weights | None: ...
    def unused_parameters(self) -> tuple[str, ...]: ...


class Watcher(Protocol):
    """What watches the layer's tensors load, a `weight_checks.Arrivals`."""

    expected: dict[str, bool]

    def expect(self) -> None: ...
    def check(self) -> None: ...


class Taken(NamedTuple):
    """One of our kernels runs the layer."""

    kernel: Kernel


class QuantizedExperts(NamedTuple):
    """One of vLLM's kernels runs experts that a preset quantized."""

    format: str
    kernel: str
    cause: str | None = None
    """Why they are not in the preset's usual format for experts."""


class Left(NamedTuple):
    """The layer is vLLM's."""

    cause: str
    in_16_bits: bool = False
    """Whether that undoes what a preset would have saved."""


@dataclass
class Decision:
    name: str
    target: str | None = None
    """The pattern of `quantization_config.targets` that chose its format."""
    method: object = None
    """The quantization method that was chosen. A model may then give the layer another."""
    refusals: list[str] = field(default_factory=list)
    """What stood in the way while that was chosen, in order."""
    outcome: Taken | QuantizedExperts | Left | None = None
    """None until the layer is settled, and for one that has no matrix to quantize."""
    arrivals: Watcher | None = None

    @property
    def kernel(self) -> Kernel | None:
        if isinstance(self.outcome, Taken):
            return self.outcome.kernel
        return None

    @property
    def experts(self) -> QuantizedExperts | None:
        if isinstance(self.outcome, QuantizedExperts):
            return self.outcome
        return None

    @property
    def reason(self) -> str | None:
        """Why the layer is left to vLLM, or None if it is not."""
        if not isinstance(self.outcome, Left):
            return None
        if self.outcome.in_16_bits:
            return f"{self.outcome.cause}, so left in 16 bits"
        return self.outcome.cause

    def error(self, cause: object) -> ValueError:
        """An error that names the layer."""
        return ValueError(f"Cannot load {self.name}: {cause}")

    @contextmanager
    def deciding(self, layer: Module) -> Iterator[None]:
        """Collect the refusals from within. One that nothing catches ends the load."""
        token = _current.set(Deciding(layer, self))
        try:
            yield
        except Declined as cause:
            raise self.error(f"{cause}.") from None
        except ValueError as error:
            unsaid = [f"{cause}. " for cause in self.refusals[:1] if cause not in str(error)]
            raise self.error(f"{''.join(unsaid)}{error}") from error
        finally:
            _current.reset(token)


class Deciding(NamedTuple):
    layer: Module
    decision: Decision


def attach(layer: Module, name: str) -> Decision:
    """Give the layer a new record."""
    decision = vars(layer)[_ATTRIBUTE] = Decision(name)
    return decision


def find(layer: Module) -> Decision | None:
    """The layer's record. It has none unless gemlite was asked for, or took it."""
    return vars(layer).get(_ATTRIBUTE)


def among(modules: Iterable[Module]) -> Iterator[tuple[Module, Decision]]:
    """The modules that have a record, each with it."""
    for module in modules:
        if decision := find(module):
            yield module, decision


def kernel_of(layer: Module) -> Kernel | None:
    """Our kernel or method that runs the layer, or None."""
    decision = find(layer)
    if decision is None:
        return None
    return decision.kernel


def current() -> Deciding | None:
    """The layer that is being decided. vLLM asks a kernel without saying for which."""
    return _current.get()


def note_refusal(cause: str) -> None:
    """Keep a cause for the layer that is being decided."""
    if deciding := current():
        deciding.decision.refusals.append(cause)
