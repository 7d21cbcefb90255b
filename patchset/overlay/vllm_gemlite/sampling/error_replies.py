"""A refusal as an HTTP reply: in its route's shape, and with its status even for a stream."""

import json

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.anthropic.api_router import translate_error_response
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMValidationError

_ANTHROPIC_ROUTES = ("/v1/messages", "/v1/messages/count_tokens")
_BEFORE_THE_ENGINE = (b"event: response.created\n", b"event: response.in_progress\n")
_ERROR_EVENTS = (b'data: {"error":', b"event: error\n")


def error_response(scope: Scope, error: VLLMValidationError) -> JSONResponse:
    """Return the 400 for `error`. Cohere's routes have a middleware that reshapes it."""
    reply = create_error_response(error)
    if scope["path"].endswith(_ANTHROPIC_ROUTES):
        return translate_error_response(reply)
    return JSONResponse(reply.model_dump(), reply.error.code)


async def refusing_before_streaming(
    app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Run `app`, but keep back a stream's 200 until the engine has had its say.

    vLLM sends that status before it checks the sampling parameters.
    """
    stream = _HeldStream(send)
    try:
        await app(scope, receive, stream.send)
    except RuntimeError as wrapper:
        # The Responses API lets the error escape from its stream, and Starlette wraps it.
        error = wrapper.__cause__
        if not isinstance(error, VLLMValidationError):
            raise
        if not stream.held:
            await _end_responses_stream(error, stream.events, send)
            return
        stream.refusal = error_response(scope, error)
    if stream.refusal is not None:
        await stream.refusal(scope, receive, send)


class _HeldStream:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.held: list[Message] = []
        self.events = 0
        self.refusal: Response | None = None

    async def send(self, message: Message) -> None:
        if self.refusal is not None:
            return
        chunk = bytes(message.get("body", b""))
        self.events += chunk.startswith(b"event:")
        if _starts_stream(message) or (self.held and chunk.startswith(_BEFORE_THE_ENGINE)):
            self.held.append(message)
            return
        if self.held and chunk.startswith(_ERROR_EVENTS):
            reply = chunk.partition(b"data:")[2].strip()
            error = json.loads(reply).get("error", {})
            if error.get("code") == 400 or error.get("type") == "invalid_request_error":
                self.refusal = Response(reply, 400, media_type="application/json")
                return
        while self.held:
            await self._send(self.held.pop(0))
        await self._send(message)


def _starts_stream(message: Message) -> bool:
    if message["type"] != "http.response.start":
        return False
    return bool(dict(message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream"))


async def _end_responses_stream(error: VLLMValidationError, number: int, send: Send) -> None:
    info = create_error_response(error).error
    # The API documents the flat fields. OpenAI's client raises only if there is an `error` too.
    event = {
        "type": "error",
        "code": "invalid_request_error",
        "message": info.message,
        "param": info.param,
        "sequence_number": number,
        "error": info.model_dump(),
    }
    body = f"event: error\ndata: {json.dumps(event)}\n\n".encode()
    await send({"type": "http.response.body", "body": body})
