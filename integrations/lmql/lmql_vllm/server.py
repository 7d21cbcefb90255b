"""A running `vllm serve`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

import requests

from lmql_vllm.engines import BackendError, Step

_CONNECT_SECONDS = 10


class Server:
    """Implements `Engine` with the completions API."""

    def __init__(self, url: str, name: str, api_key: str | None, timeout: float) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._name, self._timeout = name, timeout
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

        card = self._fetch_card()
        if card.get("owned_by") == "llama-swap":  # It lists the models itself, with no details.
            self._url = f"{self._url.removesuffix('/v1')}/upstream/{quote(name)}/v1"
            card = self._fetch_card()
        if not card.get("root") or not card.get("max_model_len"):
            raise BackendError(
                f"{self._url} does not give the source and the context length of {name!r}. "
                "If it is a proxy, use the URL of the vLLM server behind it."
            )
        self.source: str = card["root"]
        self.context_length: int = card["max_model_len"]

        # If the mask is in the log probabilities, the only token allowed is certain.
        probe = {"max_tokens": 1, "logprobs": 1, "allowed_token_ids": [0]}
        if abs(self._generate([0], probe)[0].logprobs[0]) > 1e-3:
            raise BackendError(f"Start {self._url} with --logprobs-mode processed_logprobs.")

    def generate(self, prompts: list[list[int]], options: list[dict[str, Any]]) -> list[list[Step]]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(self._generate, prompts, options))

    def score(self, prompts: list[list[int]]) -> list[list[float]]:
        choices = self._complete(prompts, {"max_tokens": 1, "prompt_logprobs": 0})
        return [
            [
                top[str(token)]["logprob"]
                for token, top in zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
            ]
            for prompt, choice in zip(prompts, choices, strict=True)
        ]

    def _fetch_card(self) -> dict[str, Any]:
        """Return what the server says of the model, or of its parent if it is a LoRA adapter."""
        listing = self._call("GET", "models")
        try:
            cards: dict[str, dict[str, Any]] = {card["id"]: card for card in listing["data"]}
        except (KeyError, TypeError):
            raise BackendError(f"{self._url}/models is not a list of models.") from None
        if self._name not in cards:
            names = ", ".join(cards)
            raise BackendError(f"{self._url} has no model {self._name!r}. It has: {names}.")
        card = cards[self._name]
        return cards.get(card.get("parent", ""), card)

    def _generate(self, prompt: list[int], options: dict[str, Any]) -> list[Step]:
        (choice,) = self._complete([prompt], options | {"return_tokens_as_token_ids": True})
        logprobs = choice["logprobs"]
        return [
            Step(_id(token), {_id(other): value for other, value in top.items()})
            for token, top in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
        ]

    def _complete(self, prompts: list[list[int]], options: dict[str, Any]) -> list[Any]:
        body = {"model": self._name, "prompt": prompts} | options
        return list(self._call("POST", "completions", body)["choices"])

    def _call(self, method: str, path: str, body: Any = None) -> Any:
        url, timeout = f"{self._url}/{path}", (_CONNECT_SECONDS, self._timeout)
        try:
            reply = requests.request(method, url, json=body, headers=self._headers, timeout=timeout)
            if reply.ok:
                return reply.json()
        except requests.RequestException as error:
            raise BackendError(f"No answer from vLLM at {url}: {error}") from error
        raise BackendError(f"{url} answered {reply.status_code}: {reply.text[:500]}")


def _id(token: str) -> int:
    return int(token.removeprefix("token_id:"))
