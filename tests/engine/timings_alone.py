"""A wheel of `--only timings` serves. `make test-long` runs this on an older release."""

from importlib.util import find_spec

import pytest
import requests

from server import SMOL, UNIPROC, serve

MESSAGES = [{"role": "user", "content": "Count to ten."}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = "--dtype", "float32", "--max-model-len", "256"
    options += "--distributed-executor-backend", UNIPROC
    with serve(tmp_path_factory.mktemp("alone"), SMOL, *options) as started:
        yield started


def test_it_has_no_gemlite():
    assert not find_spec("vllm_gemlite._vendor")
    assert not find_spec("vllm_gemlite.gemm")


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": "1, 2, 3,", "max_tokens": 4}),
        ("chat/completions", {"messages": MESSAGES, "max_tokens": 4}),
        ("messages", {"messages": MESSAGES, "max_tokens": 4}),
        ("responses", {"input": MESSAGES, "max_output_tokens": 4}),
    ],
)
def test_a_reply_has_timings(server, route, body):
    body = body | {"model": SMOL, "temperature": 0}
    reply = requests.post(f"{server.url}/v1/{route}", json=body, timeout=300)
    assert reply.ok, reply.text
    timings = reply.json()["timings"]
    assert timings["predicted_n"] == 4, timings
    assert timings["prompt_ms"] > 0
    assert timings["predicted_ms"] > 0
