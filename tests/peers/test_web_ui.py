"""The extension for text-generation-webui, against a real server."""

import json
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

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
    command = code_block("text-generation-webui.md", "cp ")
    subprocess.run(
        command.replace("text-generation-webui/user_data", str(folder)),
        shell=True,
        cwd=ROOT,
        check=True,
    )
    return folder


@pytest.fixture
def script(web_ui, server, monkeypatch):
    monkeypatch.syspath_prepend(web_ui)
    from extensions.vllm_server import script

    monkeypatch.setitem(script.params, "url", server.url)
    monkeypatch.setattr(script.shared, "stop_everything", False)
    return script


def replies(script, prompt=PROMPT, stops=None, **settings):
    return script.custom_generate_reply(prompt, prompt, STATE | settings, stops, is_chat=False)


def test_it_streams_with_nothing_but_the_standard_library(web_ui, server):
    program = f"""
import json, sys
sys.path.insert(0, {str(web_ui)!r})
from extensions.vllm_server import script
script.params["url"] = {server.url + "/v1"!r}
old_style = script.custom_generate_reply({PROMPT!r}, "", 42, {STATE!r}, None, is_chat=True)
print(json.dumps([list(old_style), script.custom_tokenized_length({PROMPT!r})]))
"""
    output = subprocess.check_output([sys.executable, "-I", "-S", "-c", program])
    texts, length = json.loads(output)
    assert texts[-1] == " 5, 6, 7,"
    assert len(texts) > 4
    assert all(texts[-1].startswith(text) for text in texts)
    assert length == 11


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
    (five,) = requests.post(f"{server.url}/tokenize", json={"prompt": "5"}).json()["tokens"]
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
