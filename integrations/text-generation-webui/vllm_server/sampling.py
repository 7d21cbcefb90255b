"""The web UI's settings, as the fields of a completion request."""

import ast
from typing import Any

_SAME_NAME = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "skip_special_tokens",
)
# vLLM refuses more by default. The web UI looks for all of them itself, and hangs up on one.
_MOST_STOP_STRINGS = 4


def fit_lengths(state: dict[str, Any], context_length: int) -> dict[str, Any]:
    """Return a copy of the settings whose lengths leave room for a prompt in the context."""
    context = min(state.get("truncation_length") or context_length, context_length)
    fitted = state | {"truncation_length": context}
    if state["max_new_tokens"] >= context:
        # A reply that could fill the context leaves at least half of it to the prompt.
        fitted |= {"max_new_tokens": context // 2, "auto_max_new_tokens": True}
    return fitted


def request(prompt: list[int], state: dict[str, Any], stopping_strings: Any) -> dict[str, Any]:
    """Return the body of a completion request. The lengths in `state` must fit the context."""
    wanted, room = state["max_new_tokens"], state["truncation_length"] - len(prompt)
    body = {name: state[name] for name in _SAME_NAME if state.get(name) is not None}
    body["prompt"] = prompt
    body["max_tokens"] = room if state.get("auto_max_new_tokens") else min(wanted, room)
    body["stop"] = _stop_strings(stopping_strings, state.get("custom_stopping_strings"))
    body["logit_bias"] = (state.get("logit_bias") or {}) | _bans(state.get("custom_token_bans"))
    if not state.get("do_sample", True):
        body["temperature"] = 0
    seed = int(state.get("seed", -1))
    if seed != -1:
        body["seed"] = seed
    if state.get("ban_eos_token"):
        body["min_tokens"] = body["max_tokens"]
        body["stop"] = []  # min_tokens would hold these back too.
    grammar = (state.get("grammar_string") or "").strip()
    if grammar:
        body["structured_outputs"] = {"grammar": grammar}
    return body


def _stop_strings(*sources: Any) -> list[str]:
    strings: list[str] = []
    for source in sources:
        if isinstance(source, str):
            strings += ast.literal_eval(f"[{source}]")
        elif source:
            strings += source
    return list(dict.fromkeys(filter(None, strings)))[:_MOST_STOP_STRINGS]


def _bans(text: str | None) -> dict[str, int]:
    try:
        return {str(int(token)): -100 for token in (text or "").split(",") if token.strip()}
    except ValueError:
        raise ValueError(f"Token bans must be ids with commas between, not {text!r}.") from None
