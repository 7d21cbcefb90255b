"""Parse a large `logit_bias` ahead of its route, in steps with pauses between them.

A route parses and validates its whole body in one go, which stops the event loop for that long.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

import msgspec

from vllm_gemlite.sampling.compact import MAX_SMALL
from vllm_gemlite.sampling.packing import PLACEHOLDER, SharedBias, clamp_biases

ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/chat/completions/batch", "/v1/responses")
"""Their requests are validated with `share_if_large`, which knows the placeholder."""
_STEP_BYTES = 2**16


async def take_out_bias(body: bytes) -> tuple[bytes, SharedBias | None]:
    """Return the body with a placeholder for its large bias, and the bias.

    Anything but strict JSON with a valid bias is returned as it is, for the route to judge.
    """
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        text = bytes(fields["logit_bias"])
        if not text.startswith(b"{") or text.count(b",") < MAX_SMALL:
            return body, None
        bias = await _parse(text)
    except (msgspec.DecodeError, KeyError, ValueError, RecursionError):
        return body, None
    return msgspec.json.encode(fields | {"logit_bias": PLACEHOLDER}), bias


async def _parse(text: bytes) -> SharedBias:
    entries: dict[str, float] = {}
    clamped: dict[int, float] = {}
    for part in _split_object(text):
        async with _then_pause():
            more = msgspec.json.decode(part, type=dict[str, float])
            entries |= more
            clamped |= clamp_biases(more)
    async with _then_pause():
        bias = SharedBias(entries)
        bias.clamped = SharedBias(clamped)
    async with _then_pause():
        _ = bias.clamped.packed
    return bias


def _split_object(text: bytes) -> Iterator[bytes]:
    """Cut a JSON object into smaller ones. A cut at a comma within a member makes invalid JSON."""
    start = 1
    while (end := text.find(b",", start + _STEP_BYTES)) >= 0:
        yield b"{" + text[start:end] + b"}"
        start = end + 1
    yield b"{" + text[start:]


@contextlib.asynccontextmanager
async def _then_pause() -> AsyncIterator[None]:
    """Leave the event loop to others for as long as the block took."""
    started = time.monotonic()
    yield
    await asyncio.sleep(time.monotonic() - started)
