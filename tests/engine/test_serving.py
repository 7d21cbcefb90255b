"""`vllm serve` with no options, and the `timings` in its replies."""

import json
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import psutil
import pytest
import requests

from server import SMOL, serve

FIELDS = [
    "cache_n",
    "prompt_n",
    "prompt_ms",
    "prompt_per_token_ms",
    "prompt_per_second",
    "predicted_n",
    "predicted_ms",
    "predicted_per_token_ms",
    "predicted_per_second",
]
both_endpoints = pytest.mark.parametrize("endpoint", ["chat", "completions"])
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("serving"), SMOL) as running:
        yield running


def ask(server, endpoint, prompt, stream=False, include_usage=True, **options):
    """The reply, or every chunk of it, as the `openai` client parsed them."""
    options = {"max_tokens": 6, "temperature": 0, "extra_body": {"ignore_eos": True}} | options
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": include_usage}}
    with server.client as client:
        if endpoint == "chat":
            messages = [{"role": "user", "content": prompt}]
            reply = client.chat.completions.create(model=SMOL, messages=messages, **options)
        else:
            reply = client.completions.create(model=SMOL, prompt=prompt, **options)
        return list(reply) if stream else [reply]


def timings_of(parts):
    """Readers take a null or a second object badly: there must be one, at the very end."""
    assert [n for n, part in enumerate(parts) if "timings" in part.model_extra] == [len(parts) - 1]
    assert list(parts[-1].timings) == FIELDS
    return parts[-1].timings


def assert_agrees(timings, usage, sequences=1):
    assert timings["cache_n"] + timings["prompt_n"] == usage.prompt_tokens
    assert timings["predicted_n"] == usage.completion_tokens
    for phase, tokens in (
        ("prompt", timings["prompt_n"]),
        ("predicted", usage.completion_tokens - sequences),
    ):
        assert timings[f"{phase}_per_token_ms"] == pytest.approx(timings[f"{phase}_ms"] / tokens)
        assert timings[f"{phase}_per_second"] == pytest.approx(
            1000 * tokens / timings[f"{phase}_ms"]
        )


def cached_tokens_so_far(server):
    lines = requests.get(f"{server.url}/metrics").text.splitlines()
    (line,) = (line for line in lines if line.startswith("vllm:prefix_cache_hits_total"))
    return float(line.split()[-1])


def test_it_is_our_wheel_that_answers(server):
    version = requests.get(f"{server.url}/version").json()["version"]
    assert version == metadata.version("vllm")
    assert "+gemlite." in version
    (reply,) = ask(server, "completions", "The capital of France is", max_tokens=2)
    assert "Paris" in reply.choices[0].text


def test_it_listens_on_loopback_and_collects_no_usage_statistics(server, testbed):
    parent = psutil.Process(server.process.pid)
    sockets = [s for p in (parent, *parent.children(recursive=True)) for s in p.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    # vLLM writes whatever it reports to this file first.
    assert not list(server.log_file.parent.rglob("usage_stats.json"))


@both_endpoints
@streamed_and_not
def test_counts_agree_with_usage_on_a_cache_miss_and_on_a_hit(server, endpoint, stream):
    prompt = f"{uuid.uuid4()} {'one two three four five ' * 28}"
    for expect_a_hit in (False, True):
        cached_before, started = cached_tokens_so_far(server), time.monotonic()
        parts = ask(server, endpoint, prompt, stream)
        elapsed_ms = (time.monotonic() - started) * 1000
        timings = timings_of(parts)
        assert_agrees(timings, parts[-1].usage)
        assert timings["predicted_n"] == 6
        assert timings["cache_n"] == cached_tokens_so_far(server) - cached_before
        assert (timings["cache_n"] >= 128) == expect_a_hit
        assert 0 < timings["prompt_ms"] + timings["predicted_ms"] < elapsed_ms


@both_endpoints
def test_without_include_usage_the_finish_chunk_carries_them(server, endpoint):
    parts = ask(server, endpoint, "Hello", stream=True, include_usage=False)
    assert parts[-1].choices[0].finish_reason == "length"
    assert_agrees(timings_of(parts), ask(server, endpoint, "Hello")[0].usage)


@both_endpoints
@streamed_and_not
def test_a_single_token_has_no_generation_rate(server, endpoint, stream):
    timings = timings_of(ask(server, endpoint, "Hello", stream, max_tokens=1))
    assert [timings[field] for field in FIELDS[5:]] == [1, 0.001, 0.0, 0.0]


@streamed_and_not
@pytest.mark.parametrize(
    ("endpoint", "prompt", "sequences"), [("chat", "Hi", 2), ("completions", ["Hi", "One two"], 4)]
)
def test_several_sequences_share_one_object(server, endpoint, prompt, sequences, stream):
    parts = ask(server, endpoint, prompt, stream, n=2, temperature=1, top_p=0.9)
    assert parts[-1].usage.completion_tokens == 6 * sequences
    assert_agrees(timings_of(parts), parts[-1].usage, sequences)


def test_a_stop_string_and_an_echo_without_generation(server):
    parts = ask(server, "completions", "1, 2, 3, 4,", True, stop="7", max_tokens=30)
    assert parts[-2].choices[0].finish_reason == "stop"
    assert_agrees(timings_of(parts), parts[-1].usage)
    (echo,) = ask(server, "completions", "Hello there", echo=True, max_tokens=0)
    assert timings_of([echo])["predicted_n"] == echo.usage.completion_tokens


def test_concurrent_requests_get_their_own_counts(server):
    def request(size):
        return ask(server, "completions", [100] * size, stream=size % 2, max_tokens=size)

    with ThreadPoolExecutor(6) as pool:
        timings = [timings_of(parts) for parts in pool.map(request, range(2, 8))]
    assert [(t["prompt_n"], t["predicted_n"]) for t in timings] == [(n, n) for n in range(2, 8)]


def test_without_statistics_there_are_none(server):
    (reply,) = ask(server, "completions", "Hi", max_tokens=2, extra_body={"use_beam_search": True})
    assert reply.usage.completion_tokens > 0
    assert "timings" not in reply.model_extra


def test_a_client_that_leaves_aborts_its_request(server):
    body = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with requests.post(f"{server.url}/v1/completions", json=body, stream=True) as reply:
        first = json.loads(next(reply.iter_lines()).removeprefix(b"data: "))
    assert "timings" not in first
    for _ in range(60):
        lines = requests.get(f"{server.url}/metrics").text.splitlines()
        (running,) = (line for line in lines if line.startswith("vllm:num_requests_running"))
        if running.endswith(" 0.0"):
            return
        time.sleep(0.5)
    pytest.fail("The request is still running.")


def test_help_offers_gemlite_and_links_to_the_release():
    text = subprocess.run(["vllm", "serve", "--help=all"], capture_output=True, text=True).stdout
    assert '"gemlite": Use gemlite' in " ".join(text.split())
    release = metadata.version("vllm").partition("+")[0]
    assert f"docs.vllm.ai/en/v{release}/api" in "".join(text.split())
