"""What the server does with a request's body before a route parses it."""

import asyncio
import re
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_gemlite.sampling.bias_parsing import ROUTES, take_out_bias
from vllm_gemlite.sampling.compact import MAX_SMALL
from vllm_gemlite.sampling.error_replies import error_response, refusing_before_streaming
from vllm_gemlite.sampling.errors import InvalidRequestError
from vllm_gemlite.sampling.packing import SharedBias, check_size, parsed_bias
from vllm_gemlite.sampling.text import check_json_text

_UPLOADS = ("multipart/", "application/octet-stream")
_CONSTRAINT = re.compile(rb'"(allowed_token_ids|logit_bias|bad_words)"\s*:\s*([\[{])\s*[^\s\]}]')


class AdmissionMiddleware:
    """Refuses oversized masks and text that cannot be encoded, and paces large masks."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turn = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _may_have_json(scope):
            return await self._app(scope, receive, send)
        body = await _read_body(receive)
        if body is None:
            return None

        try:
            entries = _count_constraints(body)
            check_json_text(body)
        except InvalidRequestError as error:
            return await error_response(scope, error)(scope, receive, send)
        if not entries:
            return await self._app(scope, _replaying(body, receive), send)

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
    """Count the entries of masks and bad words by their commas, and refuse too many unparsed."""
    total = end = 0
    while found := _CONSTRAINT.search(body, end):
        end = body.find(b"]" if found[2] == b"[" else b"}", found.end())
        if end < 0:
            break
        entries = body.count(b",", found.end(), end) + 1
        check_size(found[1].decode(), entries)
        total += entries
    return total
