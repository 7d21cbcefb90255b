"""What a model gets when it reads the weight of a layer that we quantize."""

import functools
from collections.abc import Callable
from typing import NoReturn

import torch
from torch.nn import Module

_ANSWERED = ("device", "is_contiguous", "is_cpu", "is_cuda", "is_meta", "requires_grad")
_TENSOR_ATTRIBUTES = frozenset(dir(torch.Tensor))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _raise(refusal: str) -> NoReturn:
    """torch.compile calls this for real. It would take a traced `raise` for a graph break."""
    raise ValueError(refusal)


class _Unusable:
    """torch refuses it as an argument, and so does Python's arithmetic."""

    refusal: str

    def _refuse(self, *_: object) -> NoReturn:
        _raise(self.refusal)
        raise AssertionError

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _refuse
    __truediv__ = __rtruediv__ = __rmatmul__ = __neg__ = __abs__ = __pow__ = _refuse
    __and__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __getitem__ = __setitem__ = __len__ = _refuse

    @classmethod
    def __torch_function__(
        cls,
        func: object,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> NoReturn:
        arguments = [*args, *(kwargs or {}).values()]
        while True:
            argument = arguments.pop()
            if isinstance(argument, _Unusable):
                argument._refuse()
            if isinstance(argument, (list, tuple)):
                arguments.extend(argument)


class _PackedType(_Unusable):
    """It can be compared. Casting an input to it would ruin the input."""

    def __init__(self, dtype: torch.dtype, refusal: str) -> None:
        self._dtype, self.refusal = dtype, refusal

    def __eq__(self, other: object) -> bool:
        return self._dtype == (other._dtype if isinstance(other, _PackedType) else other)

    def __hash__(self) -> int:
        return hash(self._dtype)

    def __repr__(self) -> str:
        return repr(self._dtype)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dtype, name)


class SealedWeight(_Unusable):
    """It has the parameter's device, its tags and loader, and the shape that it was sealed with."""

    _layer: Module
    _name: str
    _shape: torch.Size | None

    data_ptr = _Unusable._refuse
    """Triton looks for this method, and would swallow a refusal from the look-up."""

    def __init__(self, layer: Module, name: str, refusal: str) -> None:
        parameter = layer._parameters.get(name)
        shape = None if parameter is None else parameter.shape
        vars(self).update(_layer=layer, _name=name, _shape=shape, refusal=refusal)

    @property
    def _parameter(self) -> torch.Tensor:
        parameter = self._layer._parameters[self._name]
        assert parameter is not None
        return parameter

    @property
    def dtype(self) -> torch.dtype | _PackedType:
        dtype = self._parameter.dtype
        if dtype in (torch.float16, torch.bfloat16):  # It has not been quantized yet.
            return dtype
        return _PackedType(dtype, self.refusal)

    @property
    def shape(self) -> torch.Size:
        if self._shape is None:
            self._refuse()
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    @property
    def weight_loader(self) -> Callable[..., object]:
        """The parameter's loader. A model may hand it this object in the parameter's place."""
        loader: Callable[..., object] = self._parameter.weight_loader  # type: ignore[attr-defined]

        @functools.wraps(loader)
        def load(param: object, *args: object, **kwargs: object) -> object:
            return loader(self._parameter if param is self else param, *args, **kwargs)

        return load

    def __getattr__(self, name: str) -> object:
        # A module asks for `__qualname__` to complain that it is given this as a parameter.
        if name == "__qualname__" and not torch.compiler.is_compiling():
            self._refuse()
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _TENSOR_ATTRIBUTES and name not in _ANSWERED:
            self._refuse()
        return getattr(self._parameter, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _TENSOR_ATTRIBUTES:
            self._refuse()
        self._parameter.__setattr__(name, value)
