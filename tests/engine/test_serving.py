"""`vllm serve` as llama-swap starts it, and the `timings` in its replies."""

import json
import shlex
import shutil
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import anthropic
import openai
import pytest
import requests
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from matrix import long
from pages import code_block, llama_swap_config, llama_swap_models
from replies import ENDPOINTS, FIELDS, ask, every_endpoint, metric, streamed_and_not

LARGEST_DEFAULT_BATCH = 1024
"""vLLM's `--max-num-seqs` on its largest GPUs."""


@pytest.fixture
def server(smol_server):
    return smol_server


def test_it_is_our_wheel_that_answers(server):
    version = requests.get(f"{server.url}/version").json()["version"]
    assert version == metadata.version("vllm")
    assert "+gemlite." in version
    assert "Paris" in ask(server, "completions", "The capital of France is", tokens=2).text
    assert "no `timings`" not in server.log


def test_llama_swap_would_find_the_server_and_its_timings(server):
    entry = llama_swap_models(server.url.rpartition(":")[2])["smol"]
    assert requests.get(entry["proxy"] + entry["checkEndpoint"]).ok
    reply = ask(server, "chat", "Hi", stream=True, include_usage=False)
    assert reply.timings["predicted_n"] == 6
    assert "time_to_first_token_ms" not in reply.text
    parser = make_arg_parser(FlexibleArgumentParser())
    for name, entry in llama_swap_models(1234).items():
        args = parser.parse_args(shlex.split(entry["cmd"])[2:])
        assert (args.served_model_name, args.host, args.port) == ([name], "127.0.0.1", 1234)


def test_llama_swap_would_refuse_no_batch_and_hide_no_error():
    """Its defaults are 10 requests at a time, and a console without vLLM's log."""
    assert llama_swap_config(1234)["logToStdout"] == "both"
    for entry in llama_swap_models(1234).values():
        assert entry["concurrencyLimit"] > LARGEST_DEFAULT_BATCH


@pytest.mark.skipif(not all(map(shutil.which, ["curl", "jq"])), reason="needs curl and jq")
def test_the_guides_request_prints_them(server):
    command = code_block("guides/timings.md", "curl").replace("http://127.0.0.1:8000", server.url)
    assert list(json.loads(subprocess.check_output(command, shell=True))) == FIELDS


def test_no_process_of_the_wheel_listens_beyond_the_host_that_it_is_given(server, testbed):
    ask(server, "chat", "Hi", tokens=1)
    listening = server.listening_addresses()
    assert server.url in {f"http://{ip}:{port}" for ip, port in listening}
    assert {ip for ip, _ in listening} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("endpoint", "stream"),
    [
        ("chat", False),
        ("completions", True),
        ("responses", False),
        ("messages", True),
        long("chat", True),
        long("completions", False),
        long("responses", True),
        long("messages", False),
    ],
)
def test_counts_agree_with_usage_on_a_cache_miss_and_on_a_hit(server, endpoint, stream):
    prompt = f"{uuid.uuid4()} {'one two three four five ' * 28}"
    for expect_a_hit in (False, True):
        cached_before, started = metric(server, "prefix_cache_hits_total"), time.monotonic()
        timings = ask(server, endpoint, prompt, stream, tokens=3).check()
        elapsed_ms = (time.monotonic() - started) * 1000
        assert list(timings) == FIELDS
        assert timings["predicted_n"] == 3
        assert timings["cache_n"] == metric(server, "prefix_cache_hits_total") - cached_before
        assert (timings["cache_n"] >= 128) == expect_a_hit
        assert 0 < timings["prompt_ms"] + timings["predicted_ms"] < elapsed_ms


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_without_include_usage_the_finish_chunk_carries_them(server, endpoint):
    reply = ask(server, endpoint, "Hello", stream=True, include_usage=False)
    assert reply.parts[-1]["choices"][0]["finish_reason"] == "length"
    counts = reply.timings["prompt_n"] + reply.timings["cache_n"], reply.timings["predicted_n"]
    assert counts == ask(server, endpoint, "Hello").usage


@pytest.mark.parametrize(
    ("endpoint", "options", "last"),
    [
        ("responses", {}, "response.incomplete"),
        ("responses", {"stop": ".", "tokens": 60}, "response.completed"),
        ("messages", {}, "message_stop"),
    ],
)
def test_the_last_typed_event_carries_them(server, endpoint, options, last):
    reply = ask(server, endpoint, "Say hi.", stream=True, **options)
    assert reply.parts[-1]["type"] == last
    reply.check()


@every_endpoint
def test_timings_per_token_gives_running_values(server, endpoint):
    reply = ask(server, endpoint, "Count to ten", stream=True, timings_per_token=True)
    running = [part["timings"] for part in reply.parts if "timings" in part]
    assert ("timings" in reply.parts[0]) == (endpoint == "completions")
    assert running[-1] == reply.parts[-1]["timings"]
    assert all(list(timings) == FIELDS for timings in running)
    assert {timings["prompt_n"] + timings["cache_n"] for timings in running} == {reply.usage[0]}
    progress = [(timings["predicted_n"], timings["predicted_ms"]) for timings in running]
    assert progress == sorted(progress, key=lambda step: step[1]) == sorted(progress)
    assert progress[0][0] < progress[-1][0] == 6
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="timings_per"):
        ask(server, endpoint, "Hi", timings_per_token="often")


@every_endpoint
@streamed_and_not
def test_a_single_token_has_no_generation_rate(server, endpoint, stream):
    timings = ask(server, endpoint, "Hello", stream, tokens=1).timings
    assert [timings[field] for field in FIELDS[5:]] == [1, 0.001, 0.0, 0.0]


@pytest.mark.parametrize("stream", [long(False), True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("endpoint", "prompt", "sequences"), [("chat", "Hi", 2), ("completions", ["Hi", "One two"], 4)]
)
def test_several_sequences_share_one_object(server, endpoint, prompt, sequences, stream):
    reply = ask(server, endpoint, prompt, stream, n=2, temperature=1, top_p=0.9)
    assert reply.check(sequences)["predicted_n"] == 6 * sequences


def test_a_stop_string_and_an_echo_without_generation(server):
    reply = ask(server, "completions", "1, 2, 3, 4,", True, stop="7", tokens=30)
    assert reply.parts[-2]["choices"][0]["finish_reason"] == "stop"
    reply.check()
    echo = ask(server, "completions", "Hello there", echo=True, tokens=0)
    assert echo.timings["predicted_n"] == echo.usage[1]


@pytest.mark.parametrize("count", [12, long(64)])
def test_a_crowd_of_requests_get_their_own_counts_while_some_leave(server, count):
    def request(number):
        if number % 10 == 9:
            return leave_midway(server)
        endpoint, tokens = ENDPOINTS[number % 4], 2 + number % 3
        reply = ask(server, endpoint, " a" * (1 + number % 7), number // 4 % 2 == 1, tokens=tokens)
        assert reply.check()["predicted_n"] == tokens
        return reply.usage[0] - number % 7

    with ThreadPoolExecutor(32) as pool:
        overheads = list(pool.map(request, range(count)))
    # What is left of a prompt's length is the same for all: one token, or that and the template.
    assert len(set(overheads) - {None}) == 2
    server.wait_until_idle()


def leave_midway(server):
    body = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with requests.post(f"{server.url}/v1/completions", json=body, stream=True) as reply:
        assert "timings" not in json.loads(next(reply.iter_lines()).removeprefix(b"data: "))


def test_without_statistics_there_are_none(server):
    reply = ask(server, "completions", "Hi", tokens=2, use_beam_search=True)
    assert reply.usage[1] > 0
    assert "timings" not in reply.text


def test_help_offers_gemlite_and_links_to_the_release():
    text = subprocess.run(["vllm", "serve", "--help=all"], capture_output=True, text=True).stdout
    assert '"gemlite": Use gemlite' in " ".join(text.split())
    release = metadata.version("vllm").partition("+")[0]
    assert f"docs.vllm.ai/en/v{release}/api" in "".join(text.split())


def test_the_testbed_compiles_nothing_unless_asked(smol_server, testbed):
    assert "compilation_config={'mode': <CompilationMode.NONE: 0>" in smol_server.log
