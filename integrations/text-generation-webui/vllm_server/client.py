"""Talk to `vllm serve` with the standard library, since the web UI's pins exclude vLLM's."""

import contextlib
import http.client
import json
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.05


class ServerError(RuntimeError):
    """vLLM cannot be reached, or has refused a request."""


class BadRequestError(ServerError):
    """vLLM has found fault with what a request holds."""


class Card(NamedTuple):
    """What the server says of one of its models."""

    name: str
    context_length: int
    source: str | None


class Server:
    """A client for one `vllm serve`."""

    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        if urlsplit(self._url).scheme not in ("http", "https"):
            raise ServerError(f"The URL of vLLM must start with http:// or https://, not {url!r}.")
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def model(self, name: str) -> Card:
        """Return a model's card; without a name, that of the first.

        llama-swap has neither that card nor a tokenizer, so from then on calls take its direct
        route to the model's server.
        """
        name, card = self._fetch_card(name)
        if card.get("owned_by") == "llama-swap":
            self._url += f"/upstream/{quote(name)}"
            name, card = self._fetch_card(name)
        if not card.get("max_model_len"):
            raise ServerError(
                f"{self._url} does not give the context length of {name!r}. "
                "If it is a proxy, use the URL of the vLLM server behind it."
            )
        return Card(name, card["max_model_len"], card.get("root"))

    def tokenize(self, model: str, text: str, add_bos: bool) -> list[int]:
        """Return the ids of the text's tokens."""
        body = {"model": model, "prompt": text, "add_special_tokens": add_bos}
        with self._call("/tokenize", body) as reply:
            return list(json.load(reply)["tokens"])

    def tokenize_chat(self, model: str, chat: dict[str, Any]) -> list[int]:
        """Return the prompt that the server's own template makes of a chat request's fields."""
        with self._call("/tokenize", {"model": model} | chat) as reply:
            return list(json.load(reply)["tokens"])

    def detokenize(self, model: str, tokens: list[int]) -> str:
        """Return the text of the tokens, special ones included."""
        with self._call("/detokenize", {"model": model, "tokens": tokens}) as reply:
            return str(json.load(reply)["prompt"])

    def complete(
        self, body: dict[str, Any], is_stopped: Callable[[], bool]
    ) -> Iterator[tuple[str, int]]:
        """Yield each piece of text, with the number of tokens so far.

        Once `is_stopped()`, hang up, which aborts the request.
        """
        counted = {"include_usage": True, "continuous_usage_stats": True}
        body = body | {"stream": True, "stream_options": counted}
        try:
            with self._call("/v1/completions", body, is_stopped) as reply:
                for line in reply:
                    if is_stopped() or line.startswith(b"data: [DONE]"):
                        return
                    if line.startswith(b"data: "):
                        event = json.loads(line.removeprefix(b"data: "))
                        if "error" in event:
                            raise ServerError(f"vLLM failed: {event['error']['message']}")
                        for choice in event["choices"]:
                            yield choice["text"], event["usage"]["completion_tokens"]
            raise ServerError(f"{self._url} hung up in the middle of a reply.")
        except ServerError:
            if not is_stopped():
                raise

    def _fetch_card(self, name: str) -> tuple[str, dict[str, Any]]:
        """Return a model's name, and what the server says of it or of a LoRA adapter's parent."""
        with self._call("/v1/models") as reply:
            listing = json.load(reply)
        try:
            cards = {card["id"]: card for card in listing["data"]}
        except (KeyError, TypeError):
            raise ServerError(f"{self._url}/v1/models is not a list of models.") from None
        name = name or next(iter(cards), "")
        if name not in cards:
            raise ServerError(f"{self._url} has no model {name!r}. It has: {', '.join(cards)}.")
        return name, cards.get(cards[name].get("parent"), cards[name])

    @contextlib.contextmanager
    def _call(
        self, path: str, body: object = None, is_stopped: Callable[[], bool] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        url = urlsplit(self._url + path)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connection, done = kind(url.netloc, timeout=_CONNECT_SECONDS), threading.Event()
        try:
            connection.connect()
            connection.sock.settimeout(self._timeout)
            if is_stopped:
                watched = connection.sock, is_stopped, done
                threading.Thread(target=_hang_up_on_stop, args=watched, daemon=True).start()
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, url.path, data, self._headers)
            with connection.getresponse() as reply:
                if reply.status != 200:
                    text = reply.read(500).decode(errors="replace")
                    refusal = BadRequestError if reply.status == 400 else ServerError
                    raise refusal(f"{url.geturl()} answered {reply.status}: {text}")
                yield reply
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise ServerError(f"No answer from vLLM at {url.geturl()}: {error}") from error
        finally:
            done.set()
            connection.close()


def _hang_up_on_stop(
    line: socket.socket, is_stopped: Callable[[], bool], done: threading.Event
) -> None:
    while not done.wait(_POLL_SECONDS):
        if is_stopped():
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
            return
