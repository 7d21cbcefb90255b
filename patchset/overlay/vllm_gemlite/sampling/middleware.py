"""What the server does with a request's body before a route parses it."""

import asyncio
import re
import time

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_gemlite.sampling.bias_parsing import ROUTES, take_out_bias
from vllm_gemlite.sampling.compact import MAX_SMALL
from vllm_gemlite.sampling.error_replies import error_response, refusing_before_streaming
from vllm_gemlite.sampling.errors import InvalidRequestError
from vllm_gemlite.sampling.packing import MAX_ENTRIES, SharedBias, check_size, parsed_bias

_UPLOADS = ("multipart/", "application/octet-stream")
_CONSTRAINT = re.compile(rb'"(?:allowed_token_ids|logit_bias|bad_words)"\s*:\s*([\[{])\s*[^\s\]}]')
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|[c-fC-F](?<![^\\]\\u[dD][89abAB]..\\u[dD].))"
)
"""Such a body is not refused. Its stream only waits, in case the text has to be encoded."""


class _Masks(msgspec.Struct):
    allowed_token_ids: msgspec.Raw = msgspec.Raw()
    logit_bias: msgspec.Raw = msgspec.Raw()


class AdmissionMiddleware:
    """Refuses oversized masks, paces large ones, and lets a doubtful stream end in a 400."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turn = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _may_have_json(scope):
            return await self._app(scope, receive, send)
        body = await _read_body(receive)
        if body is None:
            return None

        entries = _count_constraints(body)
        if not entries and not _LONE_SURROGATE.search(body):
            return await self._app(scope, _replaying(body, receive), send)
        if entries > MAX_ENTRIES and scope["path"].endswith(ROUTES):
            try:
                _check_sizes(body)
            except InvalidRequestError as error:
                return await error_response(scope, error)(scope, receive, send)

        bias = None
        if entries > MAX_SMALL:
            body, bias = await self._parse_in_turn(scope, body)
        before = parsed_bias.set(bias)
        try:
            await refusing_before_streaming(self._app, scope, _replaying(body, receive), send)
        finally:
            parsed_bias.reset(before)

    async def _parse_in_turn(self, scope: Scope, body: bytes) -> tuple[bytes, SharedBias | None]:
        """Let one large mask be parsed at a time, and leave others the event loop for as long.

        Parsing holds the interpreter's lock, so a thread would not help.
        """
        await self._turn.acquire()
        try:
            if scope["path"].endswith(ROUTES):
                return await take_out_bias(body)
            return body, None
        finally:
            loop, started = asyncio.get_running_loop(), time.monotonic()
            # This runs when the caller next waits for something, by when the route has the rest.
            loop.call_soon(lambda: loop.call_later(time.monotonic() - started, self._turn.release))


def _may_have_json(scope: Scope) -> bool:
    if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
        return False
    return not Headers(scope=scope).get("content-type", "").lower().startswith(_UPLOADS)


async def _read_body(receive: Receive) -> bytes | None:
    """Return the whole body, or None if the client left."""
    chunks = []
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(chunks)


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that starts with a body which has already been read."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


def _count_constraints(body: bytes) -> int:
    """Count by their commas the entries of whatever looks like a mask or a list of bad words."""
    total = end = 0
    while match := _CONSTRAINT.search(body, end):
        end = body.find(b"]" if match[1] == b"[" else b"}", match.end())
        if end < 0:
            break
        total += body.count(b",", match.end(), end) + 1
    return total


def _check_sizes(body: bytes) -> None:
    """Refuse an oversized mask without parsing it. A nested key of the same name is no mask."""
    try:
        masks = msgspec.json.decode(body, type=_Masks)
    except (msgspec.DecodeError, ValueError, RecursionError):  # The route will judge it.
        return
    for name, text in msgspec.structs.asdict(masks).items():
        check_size(name, bytes(text).count(b",") + 1)
