"""The extension for text-generation-webui, against a real server.

The web UI cannot be installed from an index, so a few lines stand in for what the extension uses
of its v4.9, and load the extension in the same steps.
"""

import importlib.util
import inspect
import json
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import requests
from jinja2.sandbox import ImmutableSandboxedEnvironment

import proxies
from pages import ROOT, code_block
from replies import ask, metric
from server import PLACES, free_port

PROMPT = "1, 2, 3, 4,"
STATE = {
    "max_new_tokens": 9,
    "auto_max_new_tokens": False,
    "truncation_length": 8192,
    "do_sample": False,
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "typical_p": 1,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "seed": -1.0,
    "add_bos_token": True,
    "ban_eos_token": False,
    "skip_special_tokens": True,
    "custom_stopping_strings": "",
    "custom_token_bans": "",
    "grammar_string": "",
    "stream": True,
}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "What is the capital of France?"},
]
DEFAULTS = {
    "truncation_length": 10**6,
    "instruction_template_str": "{% for each in messages %}> {{ each.content }}{% endfor %}",
}
BOS = 1


@pytest.fixture
def server(smol_server):
    return smol_server


@pytest.fixture(scope="module")
def web_ui(tmp_path_factory):
    """The extension, installed by the page's command, beside all that it uses of the web UI."""
    folder = tmp_path_factory.mktemp("web-ui")
    (folder / "extensions").mkdir()
    (folder / "modules").mkdir()
    (folder / "modules" / "shared.py").write_text("stop_everything = False\n")
    command = code_block("guides/clients.md", "cp ")
    subprocess.run(
        command.replace("text-generation-webui/user_data", str(folder)),
        shell=True,
        cwd=ROOT,
        check=True,
    )
    return folder


def load_as_a_lone_module(folder):
    """Load the script as the web UI has since v4.0: with no package, and not from `sys.path`."""
    path = f"{folder}/extensions/vllm_server/script.py"
    spec = importlib.util.spec_from_file_location("user_ext_vllm_server", path)
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


@pytest.fixture
def modules():
    shared = types.SimpleNamespace(
        model=None,
        tokenizer=None,
        model_name="None",
        bos_token="<s>",
        stop_everything=False,
        args=types.SimpleNamespace(loader=None, idle_timeout=0),
        settings=dict(DEFAULTS),
        default_settings=dict(DEFAULTS),
    )
    chat = types.SimpleNamespace(jinja_env=ImmutableSandboxedEnvironment())
    modules = types.SimpleNamespace(shared=shared, chat=chat, logger=mock.Mock())
    with mock.patch.dict(sys.modules, {"modules": modules, "modules.logging_colors": modules}):
        yield modules


@pytest.fixture
def start(web_ui, server, modules):
    def start(**params):
        script = load_as_a_lone_module(web_ui)
        script.params.update({"url": server.url} | params)
        script.setup()
        return script

    return start


@pytest.fixture
def script(start):
    return start()


def render(modules, messages):
    template = modules.chat.jinja_env.from_string(
        modules.shared.settings["instruction_template_str"]
    )
    return template.render(messages=messages, add_generation_prompt=True)


def tokenize(server, **fields):
    return requests.post(f"{server.url}/tokenize", json=fields).json()["tokens"]


def sent_prompt(script, text, is_chat=False, **settings):
    with mock.patch.object(script.client.Server, "complete", return_value=[]) as complete:
        list(script.custom_generate_reply(text, text, STATE | settings, None, is_chat=is_chat))
    return complete.call_args.args[0]["prompt"]


def replies(script, prompt=PROMPT, stops=None, **settings):
    return script.custom_generate_reply(prompt, prompt, STATE | settings, stops, is_chat=False)


@pytest.mark.parametrize(
    "load",
    ["script = load_as_a_lone_module(sys.path[0])", "from extensions.vllm_server import script"],
)
def test_either_loader_needs_nothing_but_the_standard_library(web_ui, server, load):
    program = f"""
import importlib.util, json, sys
{inspect.getsource(load_as_a_lone_module)}
sys.path.insert(0, {str(web_ui)!r})
{load}
script.params["url"] = {server.url + "/v1"!r}
old_style = script.custom_generate_reply({PROMPT!r}, "", 42, {STATE!r}, None, is_chat=True)
print(json.dumps([list(old_style), script.custom_tokenized_length({PROMPT!r})]))
"""
    output = subprocess.check_output([sys.executable, "-I", "-S", "-Werror", "-c", program])
    texts, length = json.loads(output)
    assert texts[-1] == " 5, 6, 7,"
    assert len(texts) > 4
    assert all(texts[-1].startswith(text) for text in texts)
    assert length == 11


def test_the_web_ui_sees_a_model_with_the_servers_tokenizer(script, modules, server):
    shared = modules.shared
    (card, *_) = server.client.models.list()
    assert (shared.model_name, shared.bos_token) == ("smol", "")
    assert shared.settings["truncation_length"] == card.max_model_len
    assert (type(shared.model).__name__, shared.args.loader) == ("LlamaServer", "llama.cpp")
    tokens = shared.tokenizer.encode(PROMPT, add_bos_token=True)
    assert tokens == tokenize(server, prompt=PROMPT)
    assert shared.tokenizer.decode(tokens) == PROMPT
    assert shared.tokenizer.encode("") == []
    list(replies(script))
    counts = shared.model.last_prompt_token_count, shared.model.last_completion_token_count
    assert counts == (11, 9)

    state = script.state_modifier(STATE | {"truncation_length": 10**6, "max_new_tokens": 10**5})
    assert state["truncation_length"] == card.max_model_len == 2 * state["max_new_tokens"]


def test_a_chat_has_the_servers_own_prompt(script, modules, server):
    text = render(modules, CHAT)
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    expected = tokenize(server, messages=CHAT)
    assert sent_prompt(script, text) == expected
    assert script.custom_tokenized_length(text) == len(expected)
    assert sent_prompt(script, text + "Paris") == expected + tokenize(server, prompt="Paris")
    assert "Paris" in list(replies(script, text))[-1]

    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": {"a": 1}}}
    used_a_tool = [
        {"role": "assistant", "content": "", "tool_calls": [call], "raw_content": ""},
        {"role": "tool", "content": "Noon.", "tool_call_id": "1"},
    ]
    assert "Noon." in render(modules, CHAT + used_a_tool)


def test_a_template_that_insists_on_pairs_or_is_missing(start, modules):
    script = start()
    real = script.client.Server.tokenize_chat

    def insist(self, model, chat):
        if chat["messages"][1:2] == [CHAT[2]]:
            raise script.client.BadRequestError("Roles must alternate.")
        return real(self, model, chat)

    with mock.patch.object(script.client.Server, "tokenize_chat", insist):
        assert render(modules, [CHAT[0], *CHAT[2:]]) == render(modules, [CHAT[0], CHAT[3]])
    start()
    refusal = script.client.BadRequestError("No template.")
    with mock.patch.object(script.client.Server, "tokenize_chat", side_effect=refusal):
        assert render(modules, CHAT[:2]) == "> Be brief.> Hello."


def test_a_model_with_a_bos_gets_exactly_one(start, modules, server, monkeypatch):
    client = start().client
    real = client.Server.tokenize

    def with_a_bos(self, model, text, add_bos):
        return [BOS, *real(self, model, text, False)] if add_bos else real(self, model, text, False)

    monkeypatch.setattr(client.Server, "tokenize", with_a_bos)
    script = start()
    bos, plain = modules.shared.bos_token, tokenize(server, prompt=PROMPT)
    assert bos == "<|im_start|>"
    for text in PROMPT, bos + PROMPT, bos + bos + PROMPT:
        assert sent_prompt(script, text) == [BOS, *plain]
    assert sent_prompt(script, PROMPT, add_bos_token=False) == plain
    assert sent_prompt(script, PROMPT, truncation_length=13) == [BOS, *plain[-3:]]
    assert sent_prompt(script, render(modules, CHAT)) == tokenize(server, messages=CHAT)
    chosen = {"mode": "instruct", "instruction_template_str": "mine", "add_bos_token": False}
    assert sent_prompt(script, PROMPT, is_chat=True, **chosen) == [BOS, *plain]


def test_the_users_template_length_and_model_stay(start, modules):
    chosen = {"truncation_length": 100, "instruction_template_str": "mine"}
    modules.shared.settings |= chosen
    start()
    assert modules.shared.settings == chosen
    modules.shared.model = loaded = mock.Mock()
    assert list(replies(start()))[-1] == " 5, 6, 7,"
    assert modules.shared.model is loaded


def test_the_server_may_start_after_the_web_ui(start, modules, server):
    script = start(url=f"http://127.0.0.1:{free_port()}")
    assert "No answer from vLLM" in modules.logger.warning.call_args.args[0]
    assert modules.shared.model_name == "vLLM"
    script.params["url"] = server.url
    assert "Be brief." in render(modules, CHAT)
    assert modules.shared.settings["truncation_length"] < DEFAULTS["truncation_length"]


def test_the_url_may_be_llama_swaps(start, modules, server):
    with proxies.llama_swap(server) as url:
        for address in url, f"{url}/upstream/smol":
            script = start(url=address)
            assert list(replies(script))[-1] == " 5, 6, 7,"
            assert script.custom_tokenized_length(PROMPT) == 11
    modules.logger.warning.assert_not_called()


@pytest.mark.parametrize(("listing", "message"), proxies.OTHER_LISTINGS)
def test_a_server_that_is_not_vllm_is_named(start, listing, message):
    with proxies.listing_only(listing) as url:
        script = start(url=url)
        with pytest.raises(script.client.ServerError, match=message):
            list(replies(script))


def test_sampler_settings_arrive(script, server):
    settings = {"temperature": 1.5, "top_p": 0.9, "top_k": 30, "min_p": 0.01, "seed": 5}
    settings |= {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    *_, text = replies(script, do_sample=True, **settings)
    direct = ask(server, "completions", PROMPT, tokens=9, ignore_eos=False, **settings)
    assert text == direct.parts[0]["choices"][0]["text"] != " 5, 6, 7,"


@pytest.mark.parametrize(
    ("stops", "settings", "text"),
    [
        (["6"], {}, " 5, "),
        (["x"], {"custom_stopping_strings": '"\\n", ", 7"'}, " 5, 6"),
        (list("6abcdef"), {}, " 5, "),
        (None, {"grammar_string": 'root ::= " five" | " nine"'}, " five"),
        (None, {"truncation_length": 14, "auto_max_new_tokens": True, "max_new_tokens": 1}, " 5,"),
    ],
)
def test_stop_strings_grammars_and_lengths(script, stops, settings, text):
    assert list(replies(script, stops=stops, **settings))[-1] == text


def test_token_bans_and_a_prompt_that_is_too_long(script, server):
    (five,) = tokenize(server, prompt="5")
    assert "5" not in list(replies(script, custom_token_bans=f"{five}, 100"))[-1]
    long = "Some other words. " * 3000 + PROMPT
    assert list(replies(script, long, truncation_length=20))[-1] == " 5, 6, 7,"


def test_stop_ends_a_request_that_runs_and_one_that_waits(script, server):
    long = {"max_new_tokens": 4000, "ban_eos_token": True}
    event = types.SimpleNamespace(is_set=lambda: metric(server, "num_requests_waiting") > 0)
    running = [replies(script, **long) for _ in range(PLACES)]
    for reply in running:
        while not next(reply):
            pass
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(list, replies(script, stop_event=event, **long)).result(60) == [""]
    script.shared.stop_everything = True
    assert [list(reply) for reply in running] == [[]] * PLACES
    server.wait_until_idle()


def test_mistakes_are_named(script, monkeypatch):
    with pytest.raises(script.client.ServerError, match=r"999999.*out-of-vocab"):
        list(replies(script, custom_token_bans="999999"))
    with pytest.raises(ValueError, match="Token bans must be ids"):
        list(replies(script, custom_token_bans="five"))
    monkeypatch.setitem(script.params, "model", "smoll")
    with pytest.raises(script.client.ServerError, match=r"no model 'smoll'\. It has: smol, Hugg"):
        list(replies(script))
    monkeypatch.setitem(script.params, "url", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(script.client.ServerError, match=r"No answer from vLLM at .*refused"):
        list(replies(script))
