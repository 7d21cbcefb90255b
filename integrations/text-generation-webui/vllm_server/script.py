"""A text-generation-webui extension that generates with a running `vllm serve`."""

from collections.abc import Iterator
from typing import Any

from modules import shared

from . import client, sampling

# The web UI overrides these from settings.yaml, as `vllm_server-url` and so on.
params: dict[str, Any] = {
    "display_name": "vLLM server",
    "url": "http://127.0.0.1:8000",
    "model": "",
    "api_key": "",
    "timeout": 600,
}


def custom_generate_reply(
    question: str, original_question: str, *rest: Any, is_chat: bool = False
) -> Iterator[str]:
    """Yield the whole reply so far. Older versions of the web UI pass a seed before the state."""
    state, stopping_strings = rest[-2:]
    stop_event = state.get("stop_event")

    def is_stopped() -> bool:
        return bool(shared.stop_everything or (stop_event and stop_event.is_set()))

    server = _server()
    model, context_length = server.model(params["model"])
    tokens = server.tokenize(model, question, state.get("add_bos_token", True))
    body = sampling.request(tokens, context_length, state, stopping_strings)
    reply = ""
    yield reply
    for text in server.complete({"model": model} | body, is_stopped):
        reply += text
        yield reply


def custom_tokenized_length(prompt: str) -> int:
    """Return the prompt's length in tokens. With no model loaded, the web UI has no tokenizer."""
    server = _server()
    return len(server.tokenize(server.model(params["model"])[0], prompt, True))


def _server() -> client.Server:
    return client.Server(params["url"], params["api_key"], float(params["timeout"]))
