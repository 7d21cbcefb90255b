"""A text-generation-webui extension that generates with a running `vllm serve`."""

import functools
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modules import shared

if not __package__:
    # The web UI loads a user's script as a lone module. Make it the package of its folder.
    __path__ = __spec__.submodule_search_locations = [str(Path(__file__).parent)]
    __package__ = __name__

from . import client, model, sampling

# The web UI overrides these from settings.yaml, as `vllm_server-url` and so on.
params: dict[str, Any] = {
    "display_name": "vLLM server",
    "url": "http://127.0.0.1:8000",
    "model": "",
    "api_key": "",
    "timeout": 600,
}

# The web UI shows its controls for thinking if the template mentions them.
_SERVERS_TEMPLATE = """\
{#- The vllm_server extension has the server apply the model's own template. -#}
{{- vllm_server_prompt(
    messages,
    add_generation_prompt,
    tools=tools | default(none),
    enable_thinking=enable_thinking | default(true),
    thinking=enable_thinking | default(true),
    preserve_thinking=preserve_thinking | default(false),
    reasoning_effort=reasoning_effort | default("medium"),
) -}}"""


def setup() -> None:
    """Stand in for a loaded model, since the web UI refuses to generate without one."""
    from modules import chat
    from modules.logging_colors import logger

    # After "Apply flags/extensions and restart", the model is that of our earlier module.
    if shared.model is not None and type(shared.model).__module__ != model.__name__:
        return
    shared.model = shared.tokenizer = _model
    shared.args.loader = "llama.cpp"  # For most others, the web UI's API imports Transformers.
    shared.args.idle_timeout = math.inf  # It could not load this model again.
    chat.jinja_env.globals["vllm_server_prompt"] = _render
    if _has_its_default("instruction_template_str"):
        shared.settings["instruction_template_str"] = _SERVERS_TEMPLATE
    limit = None if _has_its_default("truncation_length") else shared.settings["truncation_length"]
    _model.on_new_model = functools.partial(_announce, limit)
    try:
        shared.model_name = _model.connect().card.name
    except client.ServerError as error:
        shared.model_name = params["model"] or "vLLM"
        logger.warning(f"{error}. The extension will try again with each request.")


def state_modifier(state: dict[str, Any]) -> dict[str, Any]:
    """Make the web UI drop a chat's oldest turns at the server's context length."""
    return sampling.fit_lengths(state, _model.connect().card.context_length)


def custom_generate_reply(
    question: str, original_question: str, *rest: Any, is_chat: bool = False
) -> Iterator[str]:
    """Yield the whole reply so far. Older versions of the web UI pass a seed before the state."""
    state, stopping_strings = rest[-2:]
    stop_event = state.get("stop_event")
    is_instruct = is_chat and state.get("mode") in ("instruct", "chat-instruct")
    if is_instruct and state.get("instruction_template_str") != _SERVERS_TEMPLATE:
        # The web UI leaves BOS to the template, but those that it ships have none.
        state = state | {"add_bos_token": True}

    was_stopped = threading.Event()

    def is_stopped() -> bool:
        """Once true, it stays so: the web UI clears its flag for the next reply."""
        if shared.stop_everything or (stop_event and stop_event.is_set()):
            was_stopped.set()
        return was_stopped.is_set()

    return _model.complete(question, state, stopping_strings, is_stopped)


def custom_tokenized_length(prompt: str) -> int:
    """Return the prompt's length in the server's tokens."""
    return len(_model.encode(prompt, add_bos_token=True))


def _announce(limit: int | None, served: model.Served) -> None:
    """Tell the web UI what it would have read from a model's files."""
    context_length = served.card.context_length
    shared.settings["truncation_length"] = min(limit or context_length, context_length)
    shared.bos_token = served.tokenizer.bos_token


def _render(messages: list[dict[str, Any]], add_generation_prompt: bool, **options: Any) -> str:
    """Apply the model's chat template, or the web UI's default if it has none."""
    from modules import chat

    tokenizer = _model.tokenizer
    if tokenizer.has_template:
        return tokenizer.render(messages, add_generation_prompt, **options)
    default = chat.jinja_env.from_string(shared.default_settings["instruction_template_str"])
    prompt: str = default.render(messages=messages, add_generation_prompt=add_generation_prompt)
    return tokenizer.bos_token + prompt


def _has_its_default(setting: str) -> bool:
    return bool(shared.settings[setting] == shared.default_settings[setting])


_model = model.LlamaServer(params)
