"""When the engine counts drafts and sends the counts. test_gpu_runner.py has a real server's."""

from types import SimpleNamespace

import pytest
from starlette.datastructures import State
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics, RequestStateStats

from vllm_gemlite.timings import drafts
from vllm_gemlite.timings.options import apply_timings_option

NEVER, AT_THE_END, ALWAYS = [None] * 3, [None, None, (9, 5)], [(3, 2), (6, 2), (9, 5)]


def engine(speculative=True, **options):
    """As a server with these options leaves it, but never started."""
    llm = AsyncLLM.__new__(AsyncLLM)
    llm.vllm_config = SimpleNamespace(speculative_config=object() if speculative else None)
    apply_timings_option(State({"engine_client": llm}), SimpleNamespace(**options))
    return llm


def run(llm, params, level="none"):
    """Three steps of three drafts: the counts that each brings, and what vLLM's `metrics` get."""
    scheduler = SimpleNamespace(num_spec_tokens=3, spec_decode_metrics_level=level)
    request = SimpleNamespace(sampling_params=params, spec_decode_metrics=None)
    if level != "none":
        request.spec_decode_metrics = RequestSpecDecodeMetrics.new(3)
    drafts.ask_for_drafts(llm, request)
    drafts.count_drafts(scheduler, request)
    if request.spec_decode_metrics is None:
        return NEVER, None
    sent = []
    for step, accepted in enumerate([2, 0, 3]):
        request.spec_decode_metrics.observe(3, accepted, 3)
        sent.append(drafts.drafts_to_send(scheduler, request, is_last=step == 2))
    received = []
    for counts in sent:
        state = SimpleNamespace(stats=RequestStateStats(), spec_decode_metrics=counts)
        drafts.receive_drafts(state, SimpleNamespace(spec_decode_metrics=counts))
        received.append(counts and state.stats.drafts)
    return received, state.spec_decode_metrics


@pytest.mark.parametrize(
    "options",
    [{"enable_timings": False}, {"enable_per_request_metrics": True}, {"speculative": False}],
    ids=str,
)
def test_nothing_is_counted_without_timings_or_without_drafts(options):
    params = SamplingParams(stop=["."])
    assert run(engine(**options), params) == (NEVER, None)
    assert params.extra_args is None


def test_counts_are_sent_once_unless_a_stop_string_may_end_the_sequence():
    assert run(engine(), SamplingParams(stop_token_ids=[3])) == (AT_THE_END, None)
    assert run(engine(), SamplingParams(stop=["."])) == (ALWAYS, None)


@pytest.mark.parametrize(
    ("protocol", "prompt"),
    [
        (ChatCompletionRequest, {"messages": [{"role": "user", "content": "Hi"}]}),
        (CompletionRequest, {"prompt": "Hi"}),
        (ResponsesRequest, {"input": "Hi"}),
    ],
)
@pytest.mark.parametrize(("per_token", "expected"), [(None, AT_THE_END), (True, ALWAYS)])
def test_a_stream_gets_running_counts_only_if_it_asks(protocol, prompt, per_token, expected):
    request = protocol(**prompt, stream=True, timings_per_token=per_token, vllm_xargs={"mine": 1})
    params = request.to_sampling_params(9, {})
    assert run(engine(), params) == (expected, None)
    assert params.extra_args["mine"] == 1
    assert request.vllm_xargs == {"mine": 1}


@pytest.mark.parametrize(("enabled", "expected"), [(True, ALWAYS), (False, AT_THE_END)])
def test_vllms_own_metrics_keep_their_counts(enabled, expected):
    received, metrics = run(engine(enable_timings=enabled), SamplingParams(stop=["."]), "summary")
    assert received == expected
    assert (metrics.num_spec_tokens, metrics.histogram) == (3, [1, 0, 1, 1])


def test_a_client_cannot_have_counts_sent_to_the_rust_frontend(monkeypatch):
    monkeypatch.setattr(drafts, "envs", SimpleNamespace(VLLM_USE_RUST_FRONTEND=True))
    params = SamplingParams(extra_args={"timings_drafts": "every_step"})
    assert run(engine(enable_timings=False), params) == (NEVER, None)
