"""A server with few places: queues, tool calls and extreme requests."""

import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from matrix import long
from replies import ask, metric
from server import PLACES

VOCABULARY = 49152
PROMPT = "The capital of France is"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = {
    "chat": {
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    },
    "responses": {
        "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": "weather"},
    },
    "messages": {
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "weather"},
    },
}


@pytest.fixture
def server(smol_server):
    return smol_server


def post(server, path, body):
    return requests.post(
        server.url + path, json.dumps(body), headers={"Content-Type": "application/json"}
    )


def test_times_agree_with_the_clients_clock_and_leave_out_the_queue(server):
    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(ask, server, "completions", ["One"] * PLACES, tokens=40)
        while metric(server, "num_requests_running") < PLACES and not ahead.done():
            time.sleep(0.02)
        started = time.monotonic()
        with server.client as client:
            chunks = client.completions.create(
                model=server.model, prompt="1, 2, 3,", max_tokens=30, temperature=0, stream=True
            )
            arrivals = [(1000 * (time.monotonic() - started), chunk) for chunk in chunks]
    (first, _), (last, chunk) = arrivals[0], arrivals[-1]
    assert chunk.timings["predicted_ms"] == pytest.approx(last - first, rel=0.25)
    assert 0 < chunk.timings["prompt_ms"] < first / 2


@pytest.mark.parametrize("stream", [long(False), True], ids=["whole", "streamed"])
def test_times_span_choices_that_ran_one_after_another(server, stream):
    started, choices = time.monotonic(), 3 * PLACES
    reply = ask(server, "completions", "Hi", stream, tokens=8, n=choices, temperature=1)
    timings = reply.check(choices)
    share = (timings["prompt_ms"] + timings["predicted_ms"]) / (1000 * (time.monotonic() - started))
    assert 0.6 < share < 1  # The last batch alone is a third.


@pytest.mark.parametrize("endpoint", ["chat", long("responses"), long("messages")])
@pytest.mark.parametrize("stream", [long(False), True], ids=["whole", "streamed"])
def test_a_tool_call_has_them(server, endpoint, stream):
    options = TOOLS[endpoint] | {"ignore_eos": False, "min_tokens": 0}
    reply = ask(server, endpoint, "Is it cold in Oslo?", stream, tokens=60, **options)
    assert any(kind in reply.text for kind in ('tool_calls": [{', '"function_call"', '"tool_use"'))
    reply.check()


EXTREMES = [
    ({"min_tokens": 1, "stop_token_ids": list(range(100, 228))}, "at most 128 stop_token_ids"),
    ({"seed": 2**63 - 1, "n": 2}, "seed must fit"),
    ({"seed": 2**63}, "seed"),
    ({"top_k": 2**63}, "top_k"),
    ({"thinking_token_budget": 2**63}, "thinking_token_budget"),
    ({"repetition_detection": {"max_pattern_size": 2**63, "min_count": 2}}, "repetition_detection"),
    ({"repetition_penalty": 1e-300}, "repetition_penalty"),
    ({"repetition_penalty": 1e300}, "repetition_penalty"),
    ({"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
    ({"logit_bias": dict.fromkeys(range(-1, 2000), 1)}, "logit_bias"),
    ({"allowed_token_ids": list(range(VOCABULARY + 1))}, "allowed_token_ids"),
    ({"stop_token_ids": [VOCABULARY], "min_tokens": 1}, "stop_token_ids"),
    ({"bad_words": [f"word{n}" for n in range(2000)]}, "bad.words"),
    ({"logprob_token_ids": list(range(2000)), "logprobs": 1}, "logprob_token_ids"),
    ({"logprobs": 2**40}, "logprobs"),
    ({"min_tokens": 1, "stop_token_ids": list(range(100, 227))}, None),
    ({"stop_token_ids": list(range(100, 228))}, None),
    ({"allowed_token_ids": [7] * 2000}, None),
    ({"allowed_token_ids": list(range(VOCABULARY))}, None),
    ({"logit_bias": dict.fromkeys(range(VOCABULARY), -1)}, None),
    ({"seed": -(2**63), "n": 2, "top_k": 2**40}, None),
    ({"top_p": 1e-300, "min_p": 1e-300, "temperature": 1e-300}, None),
]


@pytest.mark.parametrize(("options", "cause"), EXTREMES, ids=lambda value: str(value)[:40])
@pytest.mark.parametrize("path", [long("/v1/completions"), "/inference/v1/generate"])
def test_an_extreme_request_is_served_or_refused_and_the_server_lives(server, path, options, cause):
    options = {"max_tokens": 2, "temperature": 1} | options
    if path == "/v1/completions":
        reply = post(server, path, {"prompt": [100, 200]} | options)
    else:
        reply = post(server, path, {"token_ids": [100, 200], "sampling_params": options})
    assert reply.status_code == (400 if cause else 200), reply.text[:500]
    assert not cause or re.search(cause, reply.text)
    assert "Paris" in ask(server, "completions", PROMPT, tokens=1).text


@pytest.mark.parametrize(
    "body",
    [
        {"token_ids": [VOCABULARY]},
        {"token_ids": [-1]},
        {"priority": 2**70},
        {"sampling_params": {"logit_bias": {5: math.nan}}},
        {"sampling_params": {"logit_bias": {5: math.inf}}},
    ],
    ids=str,
)
def test_tokens_and_numbers_out_of_range_are_refused(server, body):
    body = {"token_ids": [100], "sampling_params": {"max_tokens": 1}} | body
    assert post(server, "/inference/v1/generate", body).status_code == 400
    assert "Paris" in ask(server, "completions", PROMPT, tokens=1).text


def test_a_bias_of_minus_infinity_bans_its_token(server):
    def first_token(**options):
        params = {"max_tokens": 1, "temperature": 0} | options
        body = {"token_ids": [100, 200], "sampling_params": params}
        return post(server, "/inference/v1/generate", body).json()["choices"][0]["token_ids"][0]

    best = first_token()
    assert first_token(logit_bias={best: -math.inf}) != best
