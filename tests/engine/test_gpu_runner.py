"""The GPU model runner, interpreted if need be: drafts, reasoning and masks of any size."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from vllm.usage.usage_lib import is_usage_stats_enabled

from checkpoints import write_parrot
from matrix import long
from replies import DRAFT_FIELDS, ask, every_endpoint, metric, streamed_and_not
from server import serve

VOCABULARY, END, THINK_END = 2048, 0, 3
PROMPT = "w5 w6 w9 w9 w9 w9 w9 w9"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runner")
    options = ["--speculative-config.method", "ngram_gpu"]
    options += ["--speculative-config.num_speculative_tokens", "3"]
    options += ["--speculative-config.prompt_lookup_max", "2"]
    options += ["--reasoning-parser", "deepseek_r1", "--logprobs-mode", "processed_logprobs"]
    options += ["--max-num-seqs", "4", "--dtype", "float32"]
    options += ["--enable-per-request-metrics", "--enable-timings"]
    options += ["--logits-processors", "mask_reader:MaskReader"]
    env = {"CUDA_VISIBLE_DEVICES": ""} if "CPU_TESTBED_KERNELS" in os.environ else {}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]])
    with serve(folder, write_parrot(folder / "model", VOCABULARY), *options, env=env) as running:
        yield running


def test_the_testbed_keeps_a_server_on_loopback_with_usage_statistics_off(server, testbed):
    """This is what `vllm-fork run` promises. The server was given no --host."""
    assert {ip for ip, _ in server.listening_addresses()} == {"127.0.0.1"}
    assert not is_usage_stats_enabled()
    # vLLM writes whatever it reports to this file first.
    assert not list(server.log_file.parent.rglob("usage_stats.json"))


def test_enable_timings_sends_them_beside_vllms_metrics(server):
    reply = ask(server, "chat", PROMPT)
    first_token_ms = reply.parts[0]["metrics"]["time_to_first_token_ms"]
    assert first_token_ms == pytest.approx(reply.check()["prompt_ms"])


def drafts_so_far(server):
    server.wait_until_idle()
    return [metric(server, f"spec_decode_num_{n}_tokens_total") for n in ("draft", "accepted")]


@every_endpoint
@pytest.mark.parametrize("stream", [long(False), True], ids=["whole", "streamed"])
def test_draft_counts_are_the_engines_own(server, endpoint, stream):
    before = drafts_so_far(server)
    reply = ask(server, endpoint, PROMPT, stream, tokens=9)
    counted = [now - then for now, then in zip(drafts_so_far(server), before, strict=True)]
    assert [reply.check()[field] for field in DRAFT_FIELDS] == counted
    assert counted[1] > 0
    assert "num_draft_tokens" not in reply.text  # That is --per-request-spec-decode-metrics.


def test_draft_counts_cover_all_choices_survive_a_stop_string_and_need_a_draft(server):
    before = drafts_so_far(server)[0]
    reply = ask(server, "completions", PROMPT, n=2, temperature=0.1, seed=1)
    assert reply.check(2)["draft_n"] == drafts_so_far(server)[0] - before
    reply = ask(server, "completions", PROMPT, stop="w9 w9 w9 w9", tokens=30)
    assert reply.parts[0]["choices"][0]["finish_reason"] == "stop"
    assert 0 < reply.check()["draft_n_accepted"] <= reply.timings["draft_n"]
    assert "draft_n" not in ask(server, "completions", PROMPT, tokens=1).timings


@pytest.mark.parametrize(
    ("endpoint", "mark"),
    [("chat", '"reasoning": "'), ("responses", '"reasoning_text"'), ("messages", '"thinking"')],
)
@streamed_and_not
def test_a_reply_with_reasoning_has_them(server, endpoint, mark, stream):
    # The parser takes for reasoning whatever comes before `</think>`.
    reply = ask(server, endpoint, f"<think> {PROMPT}", stream, tokens=3)
    assert mark in reply.text
    reply.check()


def distribution(server, **options):
    """The likeliest next tokens, with their log probabilities after the mask."""
    options |= {"logprobs": 5, "return_tokens_as_token_ids": True}
    (choice,) = ask(server, "completions", PROMPT, tokens=1, **options).parts[0]["choices"]
    (top,) = choice["logprobs"]["top_logprobs"]
    return {int(name.partition(":")[2]): value for name, value in top.items() if value > -50}


@pytest.mark.parametrize("size", [1024, 1025, long(VOCABULARY)])
def test_a_bias_of_any_size_does_what_a_small_one_does(server, size):
    best = max(plain := distribution(server), key=plain.get)
    small = {best: -3.0, 1000: 9.0}
    others = [token for token in range(VOCABULARY) if token not in small]
    large = small | dict.fromkeys(others[: size - 2], 0.0)
    expected = distribution(server, logit_bias=small)
    assert expected != pytest.approx(plain, abs=0.1)
    assert distribution(server, logit_bias=large) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("size", [1025, long(VOCABULARY - 1)])
def test_a_large_allowed_list_combines_with_a_bias_and_spares_the_next_request(server, size):
    best, second, third, *_ = sorted(plain := distribution(server), key=plain.get, reverse=True)
    allowed = [second, third, *(set(range(VOCABULARY)) - {best, second, third})][:size]
    masked = distribution(server, allowed_token_ids=allowed, logit_bias={best: 50, third: 1})
    assert set(masked) <= set(allowed)
    assert masked[third] - masked[second] == pytest.approx(
        plain[third] - plain[second] + 1, abs=1e-3
    )
    assert distribution(server) == pytest.approx(plain, abs=1e-3)


@pytest.mark.parametrize(("allowed", "biased"), [(1024, 1), (1025, 1), (2, 1025)])
def test_a_custom_logits_processor_sees_the_masks(server, tmp_path, allowed, biased):
    masks = {
        "allowed_token_ids": list(range(100, 100 + allowed)),
        "logit_bias": dict.fromkeys(map(str, range(biased)), 0.1),
    }
    (token,) = tokens_of(
        generate(server, max_tokens=1, vllm_xargs={"report_to": str(tmp_path)}, **masks)
    )
    assert token in masks["allowed_token_ids"]
    for report in "frontend.json", "worker.json":
        assert json.loads((tmp_path / report).read_text()) == masks


def test_requests_in_one_batch_keep_their_own_masks_through_drafts(server):
    def tokens(allowed):
        options = {"allowed_token_ids": list(allowed), "return_token_ids": True}
        reply = ask(server, "completions", PROMPT, tokens=8, temperature=2, **options)
        return set(reply.parts[0]["choices"][0]["token_ids"]) - set(allowed)

    masks = [range(10, 1040), range(100, 110), range(1000, 2040), range(500, 1600)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokens, masks)) == [set()] * 4


def test_min_tokens_holds_back_the_end_under_a_large_bias(server):
    bias = dict.fromkeys(range(1, 2000), 0) | {END: 100}
    reply = ask(server, "completions", PROMPT, logit_bias=bias, min_tokens=3, ignore_eos=False)
    assert reply.usage[1] == 4


def generate(server, **params):
    """The events of a stream. Drafts repeat the prompt's w9."""
    body = {"model": server.model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    body |= {"stream": True, "return_token_ids": True} | params
    reply = requests.post(f"{server.url}/v1/completions", json=body, timeout=300)
    if not reply.ok:
        return [reply.json()]
    lines = [line for line in reply.text.splitlines() if line.startswith("data: {")]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def tokens_of(events):
    return [token for event in events for token in event["choices"][0]["token_ids"]]


@pytest.mark.parametrize("copies", [long(1), 1025])
@pytest.mark.parametrize(  # Triton's interpreter cannot run vLLM's kernel for top_p and top_k.
    "sampling", [{}, {"temperature": 1, "min_p": 0.5}], ids=["greedy", "random"]
)
def test_a_dead_end_among_drafts_ends_that_request_alone(server, sampling, copies):
    dead_end = {"allowed_token_ids": [9] * copies, "bad_words": ["w9 w9 w9 w9"]} | sampling
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(generate, server)
        *before, last = generate(server, **dead_end)
    assert "allowed_token_ids and bad_words at position 4 " in last["error"]["message"]
    assert tokens_of(before) in ([9], [9, 9], [9, 9, 9])  # An error overtakes unread tokens.
    assert tokens_of(beside.result()) == [9] * 8


def test_a_stop_string_among_drafts_comes_before_the_dead_end(server):
    events = generate(server, allowed_token_ids=[9], bad_words=["w9 w9 w9 w9"], max_tokens=3)
    assert tokens_of(events) == [9] * 3
    events = generate(server, allowed_token_ids=[9], bad_words=["w9 w9 w9 w9"], stop="w9 w9 w9")
    assert events[-1]["choices"][0]["finish_reason"] == "stop"


def test_a_grammar_and_a_mask_that_share_no_token_are_refused(server):
    grammar = {"prompt": f"{PROMPT} </think>", "structured_outputs": {"choice": ["w7"]}}
    (refusal,) = generate(server, allowed_token_ids=[9, END], **grammar)
    assert "allowed_token_ids and structured_outputs at position 1 " in refusal["error"]["message"]


def test_a_thinking_budget_still_ends_reasoning_past_a_mask(server):
    options = {"prompt": f"<think> {PROMPT}", "thinking_token_budget": 10, "max_tokens": 4}
    assert set(tokens_of(generate(server, allowed_token_ids=[9], **options))) == {9, THINK_END}
