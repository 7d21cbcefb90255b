"""Check a request's masks and make its `Mask`, once for any number of prompts."""

from __future__ import annotations

import contextlib
import copy
import uuid
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from vllm_gemlite.sampling.compact import MAX_SMALL, Mask, intern
from vllm_gemlite.sampling.errors import InvalidRequestError

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import ModelConfig

MAX_ENTRIES = 2**19
"""For each of the two parameters. The largest vocabularies have about half as many tokens."""


class _Packed(NamedTuple):
    ids: bytes = b""
    lowest: int = 0
    highest: int = 0
    biases: bytes = b""


def _pack(name: str, ids: Collection[int], biases: Iterable[float] = ()) -> _Packed:
    check_size(name, len(ids))
    try:
        tokens, values = np.asarray(array("i", list(ids))), np.asarray(array("d", list(biases)))
    except (TypeError, OverflowError) as error:
        message = f"{name} has an out-of-vocab token id, or an entry of the wrong type: {error}."
        raise InvalidRequestError(message, parameter=name) from None
    check_biases(values)
    values[values < np.finfo(np.float32).min] = -np.inf  # As it would become in the logits.
    return _Packed(tokens.tobytes(), int(tokens.min()), int(tokens.max()), values.tobytes())


def check_size(name: str, entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise InvalidRequestError(
            f"{name} can have at most {MAX_ENTRIES:,} entries, not {entries:,}.", parameter=name
        )


def check_biases(biases: np.ndarray) -> None:
    """Refuse NaN and what overflows the logits. Minus infinity is how a token is banned."""
    if not (biases <= np.finfo(np.float32).max).all():
        raise InvalidRequestError(
            "logit_bias must not be NaN, or above the largest 32-bit float.", parameter="logit_bias"
        )


def _read_only(*_: object, **__: object) -> NoReturn:
    raise TypeError("A request's prompts share this mask. To change it, assign a copy.")


class _Shared:
    """A container that is never changed, so that it is packed once, for any number of prompts."""

    __setitem__: Callable[..., Any] = _read_only
    __delitem__: Callable[..., Any] = _read_only
    clear: Callable[..., Any] = _read_only
    pop: Callable[..., Any] = _read_only

    def __deepcopy__(self, memo: object) -> _Shared:
        return self


class SharedIds(_Shared, list[int]):
    """A large `allowed_token_ids`, as the server parsed it."""

    append = extend = insert = remove = reverse = sort = __iadd__ = __imul__ = _read_only

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    @cached_property
    def packed(self) -> _Packed:
        return _pack("allowed_token_ids", self)


class SharedBias(_Shared, dict[Any, float]):
    """A large `logit_bias`, as the server parsed it or as `clamp_biases` made it."""

    popitem = setdefault = update = __ior__ = _read_only

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    @cached_property
    def clamped(self) -> SharedBias:
        return SharedBias(_clamped_items(self))

    @cached_property
    def packed(self) -> _Packed:
        return _pack("logit_bias", self, self.values())


PLACEHOLDER = {"parsed ahead of the route": 0.0}
"""Stands in a body for `parsed_bias`. It is no valid bias, so it cannot be taken for one."""
parsed_bias = ContextVar[SharedBias | None]("parsed_bias", default=None)


def share_if_large(value: object, validate: Callable[[object], object]) -> object:
    """Validate either mask of a request body, and pack a large one now, in the body's turn."""
    if isinstance(value, _Shared):
        return value
    if value == PLACEHOLDER and parsed_bias.get() is not None:
        return parsed_bias.get()
    value = validate(value)
    if not isinstance(value, list | dict) or len(value) <= MAX_SMALL:
        return value
    shared = SharedIds(value) if isinstance(value, list) else SharedBias(value)
    with contextlib.suppress(ValueError):  # It is raised again where vLLM expects it.
        _ = shared.packed if isinstance(shared, SharedIds) else shared.clamped.packed
    return shared


def clamp_biases(logit_bias: Mapping[Any, float]) -> dict[int, float]:
    """Return the biases by integer token id, within the OpenAI API's ±100. A ban stays a ban."""
    if isinstance(logit_bias, SharedBias):
        return logit_bias.clamped
    return dict(_clamped_items(logit_bias))


def _clamped_items(logit_bias: Mapping[Any, float]) -> Iterable[tuple[int, float]]:
    biases = np.asarray(array("d", list(logit_bias.values())))
    finite = np.isfinite(biases)
    check_biases(biases[~finite])
    biases[finite] = biases[finite].clip(-100, 100)
    return zip(map(int, logit_bias), biases.tolist(), strict=True)


def ids_to_check(mask: Iterable[int]) -> Iterable[int]:
    """Return the token ids to compare with the vocabulary: of a shared mask, only its extremes."""
    if isinstance(mask, SharedIds | SharedBias):
        return {mask.packed.lowest, mask.packed.highest}
    return mask


def has_mask(params: SamplingParams) -> bool:
    return bool(params.allowed_token_ids or params.logit_bias)


def with_packed_mask(params: SamplingParams, model_config: ModelConfig) -> SamplingParams:
    """Return a copy of verified `params` with a `Mask`. A large one replaces the dict and list."""
    allowed, bias = params.allowed_token_ids, params.logit_bias
    ids = biases = _Packed()
    if allowed:
        ids = (allowed if isinstance(allowed, SharedIds) else SharedIds(allowed)).packed
    if bias:
        biases = (bias if isinstance(bias, SharedBias) else SharedBias(bias)).packed
    vocab_size = model_config.get_vocab_size()
    mask = intern(Mask(uuid.uuid4().bytes, vocab_size, ids.ids, biases.ids, biases.biases))

    params = copy.copy(params)
    params._mask = mask
    if mask.is_large:
        params.allowed_token_ids = params.logit_bias = None
    return params


def with_unpacked_mask(params: SamplingParams) -> SamplingParams:
    """Return `params` with the dict and the list that a large `Mask` has replaced."""
    mask = params._mask
    if mask is None or not mask.is_large:
        return params
    params = copy.copy(params)
    params.allowed_token_ids, params.logit_bias = mask.unpacked
    return params
