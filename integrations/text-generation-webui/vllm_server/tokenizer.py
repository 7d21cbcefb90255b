"""The served model's tokenizer and chat template, used through the server."""

import functools
import json
from collections import deque
from typing import Any

from . import client

_PROMPTS_KEPT = 32


class Tokenizer:
    """Turns text and chats into the tokens of one served model."""

    def __init__(self, server: client.Server, model: str) -> None:
        self._server, self._model = server, model
        plain, marked = (server.tokenize(model, "a", add_bos) for add_bos in (False, True))
        self._bos = marked[: marked.index(plain[0])]
        self.bos_token = self.decode(self._bos)
        """The text of the token that starts a prompt. It is empty if the model has none."""
        self._rendered: deque[tuple[str, list[int]]] = deque(maxlen=_PROMPTS_KEPT)
        """The latest chat prompts. With some tokenizers, their text would encode differently."""

    @functools.cached_property
    def has_template(self) -> bool:
        """Whether the server has a chat template. For a base model it has none."""
        try:
            self.render([{"role": "user", "content": "a"}], add_generation_prompt=True)
        except client.BadRequestError:
            return False
        return True

    def encode(self, text: str, add_bos: bool, limit: int | None = None) -> list[int]:
        """Return the text's tokens, with at most one BOS. Past `limit`, the oldest others go."""
        known = [each for each in list(self._rendered) if text.startswith(each[0])]
        start, tokens = max(known, key=lambda each: len(each[0]), default=("", []))
        if rest := text.removeprefix(start):
            tokens = tokens + self._server.tokenize(self._model, rest, add_bos=False)

        bos = self._bos if add_bos else []
        while self._bos and tokens[: len(self._bos)] == self._bos:
            bos, tokens = self._bos, tokens[len(self._bos) :]
        if limit is not None:
            tokens = tokens[-max(limit - len(bos), 1) :]
        return bos + tokens

    def decode(self, tokens: list[int]) -> str:
        """Return the text of the tokens."""
        return self._server.detokenize(self._model, tokens) if tokens else ""

    def render(
        self,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool,
        tools: list[dict[str, Any]] | None = None,
        **template_options: Any,
    ) -> str:
        """Return the prompt that the server would make of a chat."""
        chat = {
            "messages": [_for_the_api(message) for message in messages],
            "add_generation_prompt": add_generation_prompt,
            "tools": tools or None,
            "chat_template_kwargs": template_options,
        }
        try:
            tokens = self._server.tokenize_chat(self._model, chat)
        except client.BadRequestError:
            # The web UI drops old messages one at a time, and some templates insist on pairs.
            first = next((each for each in messages if each["role"] != "system"), None)
            if first is None or first["role"] != "assistant":
                raise
            paired = [each for each in messages if each is not first]
            return self.render(paired, add_generation_prompt, tools, **template_options)
        text = self.decode(tokens)
        self._rendered.append((text, tokens))
        return text


def _for_the_api(message: dict[str, Any]) -> dict[str, Any]:
    """Return a message of the web UI's as the OpenAI API spells it."""
    kept = ("role", "content", "tool_call_id")
    result = {key: value for key, value in message.items() if key in kept}
    if reasoning := message.get("reasoning_content") or message.get("thinking"):
        result["reasoning"] = reasoning
    if calls := message.get("tool_calls"):
        result["tool_calls"] = [_with_arguments_as_text(call) for call in calls]
    return result


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    if not isinstance(function["arguments"], str):
        function = function | {"arguments": json.dumps(function["arguments"])}
    return {"id": call.get("id", ""), "type": "function", "function": function}
