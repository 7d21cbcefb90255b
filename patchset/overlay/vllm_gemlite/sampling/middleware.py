"""What the server does with a request's body before a route parses it."""

import asyncio
import re
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_gemlite.sampling.compact import MAX_SMALL
from vllm_gemlite.sampling.error_replies import error_response, refusing_before_streaming
from vllm_gemlite.sampling.errors import InvalidRequestError
from vllm_gemlite.sampling.packing import check_size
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
            if entries > MAX_SMALL:
                await self._wait_for_turn()
            check_json_text(body)
        except InvalidRequestError as error:
            return await error_response(scope, error)(scope, receive, send)

        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        if entries:
            return await refusing_before_streaming(self._app, scope, receive_again, send)
        return await self._app(scope, receive_again, send)

    async def _wait_for_turn(self) -> None:
        """Let one large mask be parsed, then leave the event loop to others for as long again.

        Parsing holds the interpreter's lock, so a thread would not help.
        """
        await self._turn.acquire()
        loop, started = asyncio.get_running_loop(), time.monotonic()
        # This runs when the caller next waits for something, by when its body is parsed.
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
