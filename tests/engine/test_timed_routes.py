"""`timings` on the less common routes, and behind the clients' stream helpers."""

import time
import uuid

import anthropic
import pytest
import requests

from matrix import long
from replies import FIELDS, Reply, ask, metric, read, streamed_and_not

HELLO = [{"role": "user", "content": "Say hi."}]
TOKEN_IDS = [504, 3575, 282, 4649, 314]


@pytest.fixture
def server(smol_server):
    return smol_server


def post(server, path, **body):
    reply = requests.post(server.url + path, json={"model": server.model} | body)
    return read(reply, body.get("sampling_params", {}).get("n", 1))


def test_a_batch_of_chats_has_one_object(server):
    chats = [HELLO, [{"role": "user", "content": "Tell me a long story."}]]
    reply = post(server, "/v1/chat/completions/batch", messages=chats, max_tokens=2, temperature=0)
    assert reply.check(sequences=2)["predicted_n"] == 4


@streamed_and_not
@pytest.mark.parametrize(
    ("mode", "sampling"), [("tokens", {"n": 2}), ("tokens", {"logprobs": 1}), ("text", {})]
)
def test_tokens_in_and_out(server, mode, sampling, stream):
    body = {"token_ids": TOKEN_IDS, "output_mode": mode, "stream": stream}
    body["sampling_params"] = {"max_tokens": 3, "ignore_eos": True} | sampling
    if stream:
        body["stream_options"] = {"include_usage": True}
    sequences = sampling.get("n", 1)
    timings = post(server, "/inference/v1/generate", **body).check(sequences)
    assert (timings["prompt_n"], timings["predicted_n"]) == (len(TOKEN_IDS), 3 * sequences)


def test_derender_takes_a_reply_that_has_them(server):
    body = {"token_ids": TOKEN_IDS, "sampling_params": {"max_tokens": 2, "temperature": 0}}
    generated = post(server, "/inference/v1/generate", **body)
    generated.check()
    reply = post(server, "/v1/completions/derender", generate_responses=generated.parts)
    assert "Paris" in reply.text


def test_generative_scoring_has_the_prompts_rate(server):
    body = {"query": "Is it a city? ", "items": ["Oslo", "Cheese", "Rome"]}
    reply = post(server, "/generative_scoring", label_token_ids=[10539, 5230], **body)
    assert reply.check(sequences=3)["predicted_n"] == 3


@pytest.mark.parametrize("stream", [False, long(True)], ids=["whole", "streamed"])
def test_the_prompts_rate_is_over_what_all_choices_computed(server, stream):
    def computed():
        server.wait_until_idle()
        return metric(server, "prompt_tokens_total") - metric(server, "prompt_tokens_cached_total")

    prompts = [f"{uuid.uuid4()} {'one two three four five ' * 22}", "Hi there"]
    before = computed()
    reply = ask(server, "completions", prompts, stream, tokens=2, n=3, temperature=1)
    timings, tokens = reply.timings, computed() - before
    assert timings["prompt_n"] == reply.usage[0]
    # Later choices find the prompt's first block in the cache, and compute the rest again.
    assert timings["prompt_n"] < tokens < 3 * timings["prompt_n"]
    assert timings["prompt_per_second"] == pytest.approx(1000 * tokens / timings["prompt_ms"])
    assert timings["prompt_per_token_ms"] == pytest.approx(timings["prompt_ms"] / tokens)


@pytest.mark.parametrize("background", [False, True], ids=["stored", "background"])
def test_a_streamed_response_is_stored_with_them(server, background):
    reply = ask(server, "responses", "Hi", True, tokens=2, store=True, background=background)
    name = reply.parts[-1]["response"]["id"]
    with server.client as client:
        assert client.responses.retrieve(name).timings == reply.check()
        if background:
            events = client.responses.retrieve(name, stream=True)
            assert (
                Reply([event.to_dict(warnings=False) for event in events]).check() == reply.timings
            )


def test_a_background_response_has_them_once_it_is_done(server):
    (queued,) = ask(server, "responses", "Hi", tokens=2, background=True).parts
    assert "timings" not in queued
    with server.client as client:
        deadline = time.monotonic() + 300
        while (stored := client.responses.retrieve(queued["id"])).usage is None:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert Reply([stored.to_dict(warnings=False)]).check()["predicted_n"] == 2


def test_the_helper_for_chat_keeps_them_in_usage(server):
    call = {"messages": HELLO, "temperature": 0, "stop": " ", "max_tokens": 30}
    call["stream_options"] = {"include_usage": True}
    with server.client as client, client.chat.completions.stream(model="smol", **call) as stream:
        chunks = [event.chunk.to_dict() for event in stream if event.type == "chunk"]
        assert stream.get_final_completion().usage.timings == Reply(chunks).check()


def test_the_helper_for_responses_keeps_them_in_the_response(server):
    call = {"input": "Say hi.", "temperature": 0, "extra_body": {"stop": " "}}
    with server.client as client, client.responses.stream(model="smol", **call) as stream:
        *_, last = stream
        final = stream.get_final_response()
    assert last.response.timings == final.timings == Reply([final.to_dict(warnings=False)]).check()


def test_the_helper_for_messages_passes_them_on_with_the_usage(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    with client, client.messages.stream(model="smol", messages=HELLO, max_tokens=2) as stream:
        (usage,) = (event.usage for event in stream if event.type == "message_delta")
    assert list(usage.timings) == FIELDS
    assert usage.timings["predicted_n"] == usage.output_tokens
