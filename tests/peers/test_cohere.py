"""`timings` on Cohere's route, as Cohere's own client sees them."""

import importlib
import os
from pathlib import Path

import pytest

from peers import path_with
from replies import FIELDS, streamed_and_not
from server import SMOL, UNIPROC, serve

pytestmark = pytest.mark.long  # A server for one optional route.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Not the shared one, since this route puts a middleware in front of all the others."""
    options = ["--dtype", "float32", "--distributed-executor-backend", UNIPROC]
    env = path_with("routes") | {"VLLM_ENABLE_COHERE_API": "1"}
    with serve(tmp_path_factory.mktemp("cohere"), SMOL, *options, env=env) as running:
        yield running


@streamed_and_not
def test_coheres_client_gets_them_once(server, monkeypatch, stream):
    monkeypatch.syspath_prepend(Path(os.environ["PEERS"], "routes"))
    cohere = importlib.import_module("cohere")
    client = cohere.ClientV2(api_key="none", base_url=f"{server.url}/cohere")
    messages = [{"role": "user", "content": "Tell me a long story."}]
    call = {"model": server.model, "messages": messages, "max_tokens": 3, "temperature": 0}
    if stream:
        *others, last = client.chat_stream(**call)
        assert last.type == "message-end"
        assert not any("timings" in event.model_extra for event in others)
        tokens = last.delta.usage.tokens
    else:
        last = client.chat(**call)
        tokens = last.usage.tokens
    assert list(last.timings) == FIELDS
    assert last.timings["prompt_n"] + last.timings["cache_n"] == tokens.input_tokens
    assert last.timings["predicted_n"] == tokens.output_tokens == 3
    assert last.timings["predicted_per_second"] == pytest.approx(
        2000 / last.timings["predicted_ms"]
    )
