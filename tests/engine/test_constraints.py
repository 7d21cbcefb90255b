"""A constraint is kept or refused: on a server, and in `LLM`."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import requests
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine.llm_engine import LLMEngine

from matrix import long
from pages import code_block
from replies import ask, streamed_and_not
from vllm_gemlite.sampling.admission import admit

VOCABULARY, LIMIT = 49152, 2**19
END, ONE, A, B = 2, 33, 81, 82
PROMPT = "The capital of France is"
MESSAGES = [{"role": "user", "content": PROMPT}]
BODIES = {
    "/v1/completions": {"prompt": PROMPT, "max_tokens": 4},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 4},
    "/v1/chat/completions/batch": {"messages": [MESSAGES] * 2, "max_tokens": 4},
    "/v1/responses": {"input": PROMPT, "max_output_tokens": 16},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 4},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/inference/v1/generate": {"token_ids": [100, 200], "sampling_params": {"max_tokens": 4}},
    "/invocations": {"prompt": PROMPT, "max_tokens": 4},
    "/tokenize": {"prompt": PROMPT},
}
COMPLETIONS, CHAT, BATCH, RESPONSES, ANTHROPIC, COUNT, TOKENS, *_ = BODIES


@pytest.fixture
def server(smol_server):
    return smol_server


@pytest.fixture
def llm(application):
    return application.llm


def post(server, path, stream=False, encode=json.dumps, **options):
    body = BODIES[path] | {"model": server.model, "stream": stream}
    if path == TOKENS:
        options = {"sampling_params": body["sampling_params"] | options}
    headers = {"Content-Type": "application/json"}
    return requests.post(server.url + path, encode(body | options), headers=headers, timeout=300)


def refusal(reply):
    assert reply.status_code == 400, reply.text[:500]
    return reply.json()["error"]["message"]


def events(reply):
    assert reply.status_code == 200
    lines = [line for line in reply.text.splitlines() if line.startswith("data: {")]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def ban_all_but(*tokens):
    return dict.fromkeys(set(range(VOCABULARY)) - set(tokens), -math.inf)


def names(options):
    return "+".join(options)


CHOICE = {"structured_outputs": {"choice": ["b"]}}
NO_FIRST_TOKEN = [
    {"allowed_token_ids": [A], "bad_words": ["a"]},
    {"allowed_token_ids": [A] * 1025, "bad_words": ["a"]},
    {"allowed_token_ids": [END], "min_tokens": 1},
    {"allowed_token_ids": [A], "logit_bias": {A: -math.inf}},
    {"logit_bias": ban_all_but()},
    {"allowed_token_ids": [A]} | CHOICE,
    {"allowed_token_ids": [0]} | CHOICE,  # Only the grammar forbids what the sampler falls back on.
    {"bad_words": ["b"]} | CHOICE,
]


@pytest.mark.parametrize("options", NO_FIRST_TOKEN, ids=names)
@pytest.mark.parametrize(
    ("path", "stream"),
    [(COMPLETIONS, False), (CHAT, True), long(BATCH, False), long(TOKENS, True)],
)
def test_no_first_token_is_a_400_that_names_the_parameters(server, path, stream, options):
    message = refusal(post(server, path, stream, **options))
    assert f"No token satisfies {' and '.join(options)} at position 1 " in message
    server.wait_until_idle()


@streamed_and_not
def test_responses_has_the_same_400(server, stream):
    reply = post(server, RESPONSES, stream, logit_bias={B: -math.inf}, **CHOICE)
    assert "logit_bias and structured_outputs at position 1 " in refusal(reply)


def test_a_last_token_that_only_the_grammar_forbids_is_not_returned(server):
    options = {"allowed_token_ids": [0], "max_tokens": 1, "prompt_logprobs": 1} | CHOICE
    assert "No token satisfies" in refusal(post(server, COMPLETIONS, **options))
    server.wait_until_idle()


LATER = {"allowed_token_ids": [ONE], "bad_words": ["111"]}


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"n": 3, "top_p": 0.5, "top_k": 5}], ids=["greedy", "random"]
)
def test_a_later_dead_end_ends_that_request_alone(server, sampling):
    options = LATER | sampling | {"return_token_ids": True, "logprobs": 1}
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(ask, server, "completions", "1, 2, 3,", tokens=12)
        whole = post(server, COMPLETIONS, **options)
        *chunks, last = events(post(server, COMPLETIONS, True, **options))
    assert "allowed_token_ids and bad_words at position 3 " in refusal(whole)
    assert last["error"] == whole.json()["error"]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert {token for choice in choices for token in choice["token_ids"]} == {ONE}
    assert not any(choice["finish_reason"] for choice in choices)
    assert beside.result().parts[0]["choices"][0]["text"] == " 4, 5, 6, 7,"
    server.wait_until_idle()


def test_a_responses_stream_ends_in_an_error_that_the_client_raises(server):
    options = {"logit_bias": {B: -math.inf}, "structured_outputs": {"regex": "1b"}}
    *_, before, last = events(post(server, RESPONSES, True, **options))
    assert (last["type"], last["sequence_number"]) == ("error", before["sequence_number"] + 1)

    def send_infinity(request):  # The client's own encoder refuses to.
        body = request.content.replace(b"-1.2345", b"-1e9999")
        request.stream = type(request.stream)(body)

    options["logit_bias"] = {B: -1.2345}
    http = openai.DefaultHttpxClient(event_hooks={"request": [send_infinity]})
    with server.client.with_options(http_client=http) as client:
        call = {"model": server.model, "input": PROMPT, "stream": True, "extra_body": options}
        with pytest.raises(openai.APIError, match="structured_outputs at position 2"):
            list(client.responses.create(**call))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"allowed_token_ids": [A, B], "bad_words": ["a"]}, "bbbb"),
        ({"allowed_token_ids": [A, B], "logit_bias": {B: -math.inf, A: -1e300}}, "aaaa"),
        ({"logit_bias": ban_all_but(B)}, "bbbb"),
        ({"allowed_token_ids": [A, END], "min_tokens": 2, "logit_bias": {END: 100}}, "aa"),
        (LATER | {"max_tokens": 2}, "11"),
        (LATER | {"stop": "11"}, ""),
        ({"allowed_token_ids": [B, END], "min_tokens": 3} | CHOICE, "b"),
    ],
    ids=lambda value: value if isinstance(value, str) else names(value),
)
@pytest.mark.parametrize("stream", [long(False), True], ids=["whole", "streamed"])
def test_constraints_that_leave_a_token_are_kept(server, stream, options, text):
    reply = post(server, COMPLETIONS, stream, **options)
    parts = events(reply) if stream else [reply.json()]
    assert "".join(part["choices"][0]["text"] for part in parts) == text


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {A: -100}},
        {"bad_words": ["a"]},
        {"min_tokens": 1},
        {"response_format": {"type": "json_object"}},
        CHOICE,
    ],
    ids=names,
)
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_beam_search_refuses_what_it_would_ignore(server, path, options):
    reply = post(server, path, use_beam_search=True, **options)
    assert refusal(reply).startswith(f"use_beam_search does not support {names(options)}.")


def test_beam_search_keeps_allowed_tokens(server):
    unset = {"logit_bias": {}, "bad_words": [], "response_format": {"type": "text"}}
    reply = post(server, COMPLETIONS, use_beam_search=True, allowed_token_ids=[A], **unset)
    assert reply.json()["choices"][0]["text"] == "aaaa"


@pytest.mark.parametrize("bias", [math.nan, math.inf])
@pytest.mark.parametrize("size", [1, 2000])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, BATCH, RESPONSES, TOKENS])
def test_a_bias_that_is_no_number_is_refused(server, path, size, bias):
    reply = post(server, path, path != BATCH, logit_bias=dict.fromkeys(range(size), 1) | {0: bias})
    assert "logit_bias must not be NaN" in refusal(reply)


@pytest.mark.parametrize(
    "encode", [json.dumps, long(lambda body: json.dumps(body).encode("utf-16"))]
)
def test_a_mask_past_the_limit_is_refused(server, encode):
    at_limit = post(server, COMPLETIONS, False, encode, allowed_token_ids=[A] * LIMIT, max_tokens=1)
    assert at_limit.json()["choices"][0]["text"] == "a"
    reply = post(server, COMPLETIONS, False, encode, allowed_token_ids=[A] * (LIMIT + 1), n=16)
    assert "allowed_token_ids can have at most 524,288 entries" in refusal(reply)


def test_a_nested_key_with_a_masks_name_has_no_limit(server):
    reply = post(server, COMPLETIONS, notes={"logit_bias": [0] * (LIMIT + 1)}, max_tokens=1)
    assert reply.status_code == 200, reply.text


def test_a_large_mask_holds_for_every_prompt_and_sequence(server):
    mask = {"allowed_token_ids": [A, B] * 600, "logit_bias": dict.fromkeys(range(B, 2000), -100)}
    many = post(server, COMPLETIONS, prompt=["x", "y"], n=3, seed=1, max_tokens=1, **mask).json()
    assert [choice["text"] for choice in many["choices"]] == ["a"] * 6
    batch = post(server, BATCH, max_tokens=1, **mask).json()
    assert [choice["message"]["content"] for choice in batch["choices"]] == ["a"] * 2


@pytest.mark.parametrize("path", [COMPLETIONS, long(CHAT), RESPONSES, long("/invocations")])
def test_large_biases_that_arrive_together_each_reach_their_own_request(server, path):
    def first_letter(token, encoding, stream):
        bias = dict.fromkeys(range(100, 2000), -1) | {token: 1000}
        lengths = {"max_tokens": 2, "max_output_tokens": 2}
        reply = post(server, path, stream, ENCODINGS[encoding], logit_bias=bias, **lengths)
        return re.search(r'"(?:text|content|delta)": ?"(\w)', reply.text)[1]

    with ThreadPoolExecutor(3) as pool:
        encodings, streams = ["escaped", "raw", "bom"], [False, True, False]
        assert list(pool.map(first_letter, [A, B, ONE], encodings, streams)) == ["a", "b", "1"]


@pytest.mark.parametrize("entry", [{"x": 1}, {2**40: 1}, {VOCABULARY: 1}, {0: "x"}], ids=str)
def test_one_bad_entry_in_a_large_bias_is_refused(server, entry):
    reply = post(server, COMPLETIONS, logit_bias=dict.fromkeys(range(1, 2000), 1) | entry)
    assert "logit_bias" in refusal(reply)


def test_a_rendered_request_keeps_its_large_mask(server):
    bias = dict.fromkeys(map(str, range(2000)), -200)
    body = {"prompt": PROMPT, "logit_bias": bias, "allowed_token_ids": list(range(2000))}
    (rendered,) = requests.post(f"{server.url}/v1/completions/render", json=body).json()
    assert rendered["sampling_params"]["logit_bias"] == dict.fromkeys(bias, -100)
    assert rendered["sampling_params"]["allowed_token_ids"] == body["allowed_token_ids"]


HALF = "a\ud800"
BAD_TEXT = [
    (COMPLETIONS, {"prompt": HALF}, "prompt"),
    (COMPLETIONS, {"stop": ["x", "\udc00\ud800"]}, "stop"),
    (COMPLETIONS, {"bad_words": [HALF]}, "bad_words"),
    (COMPLETIONS, {"structured_outputs": {"regex": HALF}}, "structured_outputs"),
    (COMPLETIONS, {"structured_outputs": {"choice": [HALF]}}, "structured_outputs"),
    (COMPLETIONS, {"stop": HALF, "n": 2}, "stop"),
    (COMPLETIONS, {"vllm_xargs": {HALF: 1}}, "extra_args"),
    (CHAT, {"messages": [{"role": "user", "content": HALF}]}, "prompt"),
    (CHAT, {"session_id": HALF}, "session_id"),
    (CHAT, {"kv_transfer_params": {"a": {"b": [HALF]}}}, "extra_args"),
    (BATCH, {"stop": HALF}, "stop"),
    (RESPONSES, {"stop": HALF}, "stop"),
    (ANTHROPIC, {"stop_sequences": [HALF]}, "stop"),
    (COUNT, {"system": HALF}, "prompt"),
    ("/invocations", {"stop": "\\ud83d\ude00"}, "stop"),
    ("/tokenize", {"prompt": HALF}, "prompt"),
]
ENCODINGS = {
    "escaped": json.dumps,
    "raw": lambda body: json.dumps(body, ensure_ascii=False).encode(errors="surrogatepass"),
    "bom": lambda body: json.dumps(body).encode("utf-8-sig"),
    "utf-16": lambda body: json.dumps(body).encode("utf-16"),
}


@pytest.mark.parametrize(("path", "options", "field"), BAD_TEXT, ids=lambda part: ascii(part)[:30])
def test_a_lone_surrogate_that_must_be_encoded_is_a_400(server, path, options, field):
    replies = [post(server, path, False, encode, **options) for encode in ENCODINGS.values()]
    replies.append(post(server, path, path != BATCH, **options))
    for reply in replies:
        assert refusal(reply).startswith(f"{field} cannot be encoded as UTF-8")
        if path in (ANTHROPIC, COUNT):
            assert reply.json()["type"] == "error"
            assert reply.json()["error"]["type"] == "invalid_request_error"
        else:
            assert reply.json()["error"]["param"] == field


@pytest.mark.parametrize(
    ("path", "options"),
    [
        (RESPONSES, {"metadata": {"title": HALF}, "max_output_tokens": 1}),
        (COMPLETIONS, {"request_id": HALF}),
        (COMPLETIONS, {"model": HALF}),
        (TOKENS, {"stop": HALF}),
    ],
    ids=lambda part: ascii(part)[:30],
)
@streamed_and_not
def test_a_lone_surrogate_that_a_route_encodes_or_echoes_is_a_400(server, stream, path, options):
    assert "surrogate" in refusal(post(server, path, stream, **options))


@streamed_and_not
def test_a_lone_surrogate_that_is_never_encoded_is_served(server, stream):
    unused = {"user": HALF, "metadata": {"title": HALF}, "chat_title": HALF}
    unused["messages"] = [MESSAGES[0] | {"name": HALF}]  # The template leaves names out.
    reply = post(server, CHAT, stream, max_tokens=1, **unused)
    assert reply.status_code == 200, reply.text
    assert re.search('"finish_reason": ?"length"', reply.text)


def test_a_long_key_over_many_items_takes_little_memory(server):
    """A path for each item would take 800 MB."""
    process = Path("/proc", str(server.process.pid))

    def peak_megabytes():
        return int(re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())[1]) / 1024

    (process / "clear_refs").write_text("5")  # This resets the peak.
    before = peak_megabytes()
    for last, status in ("a", 200), (HALF, 400):
        extra = {"k" * 40_000: ["a"] * 20_000 + [last]}
        assert post(server, COMPLETIONS, vllm_xargs=extra, max_tokens=1).status_code == status
    assert peak_megabytes() - before < 100


@pytest.mark.parametrize("encoding", ["escaped", long("raw"), long("bom"), long("utf-16")])
def test_pairs_and_text_about_surrogates_pass(server, encoding):
    text = "\U0001f600 한 \\ud800 \\\U0001f600"
    reply = post(server, COMPLETIONS, False, ENCODINGS[encoding], prompt=text, echo=True, stop=text)
    assert reply.json()["choices"][0]["text"].startswith(text)


def generate(llm, prompts, params):
    return [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False)]


def assert_is_clean(llm):
    assert not llm.llm_engine.has_unfinished_requests()
    (output,) = generate(llm, PROMPT, SamplingParams(temperature=0, max_tokens=1))
    assert output.text == " Paris"


@pytest.mark.parametrize("options", NO_FIRST_TOKEN, ids=names)
def test_llm_raises_if_there_is_no_first_token(llm, options):
    if "structured_outputs" in options:
        options = options | {"structured_outputs": StructuredOutputsParams(choice=["b"])}
    with pytest.raises(ValueError, match=" and ".join(options)) as raised:
        generate(llm, [PROMPT] * 2, SamplingParams(n=2, **options))
    assert isinstance(raised.value, VLLMValidationError)
    assert_is_clean(llm)


def test_llm_serves_the_manuals_mask(llm):
    params = eval(code_block("reference/requests.md", "SamplingParams"))
    (output,) = generate(llm, PROMPT, params)
    assert len(params.allowed_token_ids) > 1024
    assert output.token_ids
    assert set(output.token_ids) <= set(params.allowed_token_ids)


def test_llm_reports_a_later_dead_end_beside_the_other_outputs(llm):
    params = [SamplingParams(logprobs=1, **LATER), SamplingParams(temperature=0, max_tokens=6)]
    ended, other = generate(llm, [PROMPT, "1, 2, 3,"], params)
    assert (ended.text, list(ended.token_ids), ended.finish_reason) == ("11", [ONE] * 2, "error")
    assert "allowed_token_ids and bad_words at position 3 " in ended.stop_reason
    assert (other.text, other.finish_reason) == (" 4, 5,", "length")


def test_a_stream_is_refused_or_ends_in_an_error(llm):
    with pytest.raises(ValueError, match="allowed_token_ids and bad_words at position 1 "):
        llm.stream(PROMPT, SamplingParams(**NO_FIRST_TOKEN[0]))
    parts = [output.outputs[0] for output in llm.stream(PROMPT, SamplingParams(**LATER))]
    assert [token for part in parts for token in part.token_ids] == [ONE] * 2
    assert parts[-1].finish_reason == "error"
    assert "allowed_token_ids and bad_words at position 3 " in parts[-1].stop_reason
    assert_is_clean(llm)


def test_llm_refuses_a_lone_surrogate_in_a_chat(llm):
    with pytest.raises(ValueError, match="prompt cannot be encoded"):
        llm.chat([{"role": "user", "content": HALF}], use_tqdm=False)


@pytest.mark.parametrize("n", [1, 2])
def test_an_engine_forgets_a_request_that_it_could_not_send(llm, n):
    engine = llm.llm_engine
    with pytest.raises(ValueError, match="stop cannot be encoded"):
        # vLLM's own method, since that of `LLM`'s engine clears up after any error.
        LLMEngine.add_request(engine, "unsent", PROMPT, SamplingParams(n=n, stop=HALF))
    processor = engine.output_processor
    assert (processor.request_states, processor.parent_requests) == ({}, {})


def test_bad_words_that_no_tokenizer_has_read_are_refused():
    with pytest.raises(ValueError, match="bad_words needs a tokenizer"):
        admit(SamplingParams(bad_words=["a"]), priority=0)


def test_llm_sees_a_change_to_a_large_mask_and_leaves_the_callers_alone(llm):
    params = SamplingParams(max_tokens=1, logit_bias=ban_all_but(A))
    assert [each.text for each in generate(llm, ["x", "y"], params)] == ["a", "a"]
    params.logit_bias |= {A: -math.inf, B: 0}
    assert [each.text for each in generate(llm, ["x", "y"], params)] == ["b", "b"]


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (HALF, {}, "prompt cannot be encoded"),
        ({"prompt": PROMPT, "cache_salt": HALF}, {}, "cache_salt"),
        (PROMPT, {"stop": HALF}, "stop cannot be encoded"),
        (PROMPT, {"bad_words": [HALF]}, "bad_words cannot be encoded"),
        (PROMPT, {"extra_args": {"a": {HALF: 1}}}, r"extra_args cannot .* in .a.ud800"),
        (PROMPT, {"structured_outputs": StructuredOutputsParams(regex=HALF)}, "outputs cannot"),
        (PROMPT, {"allowed_token_ids": [A] * (LIMIT + 1)}, "at most 524,288 entries"),
        (PROMPT, {"allowed_token_ids": [1.5]}, "allowed_token_ids has .* wrong type"),
        (PROMPT, {"logit_bias": {2**40: 1}}, "logit_bias contain out-of-vocab"),
    ],
    ids=lambda each: ascii(each)[:30],
)
def test_llm_refuses_and_leaves_nothing_registered(llm, prompt, options, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        generate(llm, prompt, SamplingParams(**options))
    with pytest.raises(VLLMValidationError, match=cause):
        llm.stream(prompt, SamplingParams(**options))
    assert not llm.llm_engine.output_processor.request_states
    assert_is_clean(llm)
