"""Send a mask to an engine with a request's first sequence, and only its key with the others.

An engine keeps the last few masks that each client sent. The client counts its own attempts, which
are never fewer, so it refers only to what the engine still has.
"""

from __future__ import annotations

import contextlib
import copy
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from vllm_gemlite.sampling.compact import Mask, intern

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest

_KEPT = 8
_TRUSTED_SECONDS = 1.0
"""Elastic scaling can put a new engine in an old one's place, but not this quickly."""


@dataclass
class _Attempt:
    key: bytes
    trusted_until: float = 0.0


_attempts: weakref.WeakKeyDictionary[object, defaultdict[bytes, deque[_Attempt]]]
_attempts = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def sending_mask_once(
    client: object, request: EngineCoreRequest, engine: bytes | None = None
) -> Iterator[EngineCoreRequest]:
    """Yield the request in the form to send, within the block, from `client` to `engine`."""
    params = request.sampling_params
    if params is None or params._mask is None:
        yield request
        return

    key = params._mask.key
    params = copy.copy(params)
    params.allowed_token_ids = params.logit_bias = None
    request = msgspec.structs.replace(request, sampling_params=params)
    by_engine = _attempts.setdefault(client, defaultdict(lambda: deque(maxlen=_KEPT)))
    attempts, now = by_engine[engine or b""], time.monotonic()
    if any(each.key == key and now < each.trusted_until for each in attempts):
        params._mask = Mask(key)
        yield request
        return

    attempt = _Attempt(key)
    attempts.append(attempt)
    yield request
    attempt.trusted_until = now + _TRUSTED_SECONDS  # Not reached if the send failed.


class MaskReceiver:
    """The engine's end of `sending_mask_once`."""

    def __init__(self) -> None:
        self._by_client: defaultdict[int, deque[tuple[bytes, Mask]]]
        self._by_client = defaultdict(lambda: deque(maxlen=_KEPT))

    def restore(self, request: EngineCoreRequest) -> None:
        """Give a request that has just been decoded the engine's one copy of its mask."""
        params = request.sampling_params
        if params is None or params._mask is None:
            return
        received, key = self._by_client[request.client_index], params._mask.key
        if params._mask.vocab_size:
            received.append((key, intern(params._mask)))
        mask = params._mask = dict(received)[key]
        if not mask.is_large:
            params.allowed_token_ids, params.logit_bias = mask.unpacked
