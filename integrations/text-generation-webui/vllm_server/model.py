"""The served model, in the shape that the web UI expects of a loaded one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, SupportsInt

from . import client, sampling
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class Served:
    """What one server serves."""

    server: client.Server
    card: client.Card
    tokenizer: Tokenizer


class LlamaServer:
    """The web UI's model and tokenizer.

    The web UI tells its backends apart by the name of their class. This name is that of the one
    that also runs behind HTTP, and the only one for which it needs no torch.
    """

    def __init__(self, params: dict[str, Any]) -> None:
        self._params = params
        self.on_new_model: Callable[[Served], None] = lambda _: None
        self._served: Served | None = None
        self._identity: object = None
        self.last_prompt_token_count = 0
        self.last_completion_token_count = 0

    def connect(self) -> Served:
        """Ask the server what it serves now, since it may have been restarted."""
        params = self._params
        server = client.Server(params["url"], params["api_key"], float(params["timeout"]))
        card = server.model(params["model"])
        if self._served is None or self._identity != (params, card):
            self._served = Served(server, card, Tokenizer(server, card.name))
            self._identity = dict(params), card
            self.on_new_model(self._served)
        return self._served

    @property
    def tokenizer(self) -> Tokenizer:
        """That of the last connection. The web UI counts too often to ask each time."""
        return (self._served or self.connect()).tokenizer

    def complete(
        self, text: str, state: dict[str, Any], stops: Any, is_stopped: Callable[[], bool]
    ) -> Iterator[str]:
        """Yield the whole reply so far."""
        served = self.connect()
        state = sampling.fit_lengths(state, served.card.context_length)
        room = state["truncation_length"] - state["max_new_tokens"]
        prompt = served.tokenizer.encode(text, state.get("add_bos_token", True), room)
        body = {"model": served.card.name} | sampling.request(prompt, state, stops)
        self.last_prompt_token_count, self.last_completion_token_count = len(prompt), 0
        reply = ""
        yield reply
        for piece, tokens_so_far in served.server.complete(body, is_stopped):
            reply += piece
            self.last_completion_token_count = tokens_so_far
            yield reply

    # The web UI calls the rest.

    def encode(self, text: str, add_bos_token: bool = False, **_: object) -> list[int]:
        return self.tokenizer.encode(text, add_bos_token)

    def decode(self, token_ids: Iterable[SupportsInt], **_: object) -> str:
        return self.tokenizer.decode([int(token) for token in token_ids])

    def stop(self) -> None:
        """Leave the server running, since the web UI did not start it."""

    def get_logits(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("The vllm_server extension has no logprobs. Ask vLLM itself.")

    get_prompt_logprob_entries = get_logits
