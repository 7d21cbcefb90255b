"""The arithmetic of `timings`, on engine outputs with known clocks."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionStreamResponse
from vllm.outputs import CompletionOutput
from vllm.v1.metrics.stats import RequestStateStats

from vllm_gemlite.timings.chunks import ChunkTimer
from vllm_gemlite.timings.observed import observe_each
from vllm_gemlite.timings.responses import timed_stream
from vllm_gemlite.timings.speech import SpeechTimer
from vllm_gemlite.timings.timer import Counts, Timer


def output(scheduled, first, last, *, cached=0, finished=True):
    return SimpleNamespace(
        metrics=RequestStateStats(scheduled_ts=scheduled, first_token_ts=first, last_token_ts=last),
        num_cached_tokens=cached,
        outputs=[CompletionOutput(0, "", [7], None, None)],
        finished=finished,
    )


def test_cached_tokens_and_the_first_token_cost_no_time():
    timer = Timer()
    timer.observe(output(10.0, 10.5, 12.5, cached=30))
    assert timer.timings(Counts(40, 5)) == {
        "cache_n": 30,
        "prompt_n": 10,
        "prompt_ms": 500.0,
        "prompt_per_token_ms": 50.0,
        "prompt_per_second": 20.0,
        "predicted_n": 5,
        "predicted_ms": 2000.0,
        "predicted_per_token_ms": 500.0,
        "predicted_per_second": 2.0,
    }


def test_several_prompts_divide_the_whole_time_between_the_phases():
    timer = Timer(3)
    timer.observe(output(1.0, 2.0, 5.0, cached=1), 0)
    timer.observe(output(1.5, 3.0, 4.0, cached=2), 1)
    assert not timer.finished
    assert timer.final(SimpleNamespace(prompt_tokens=9, completion_tokens=9)) is None
    timer.observe(output(5.0, 6.0, 8.0), 2)
    timings = timer.timings(Counts(9, 11))
    assert (timings["cache_n"], timings["prompt_ms"], timings["predicted_ms"]) == (3, 3000, 4000)
    assert timings["predicted_per_second"] == 2.0


def test_the_prompts_rate_counts_what_each_choice_computed():
    timer, final = Timer(), output(1.0, 3.0, 4.0, cached=10)
    final.prompt_token_ids, final.encoder_prompt_token_ids = [7] * 100, None
    final.outputs = [
        CompletionOutput(index, "", [7], None, None, num_cached_tokens=cached)
        for index, cached in enumerate([10, 80, 80])
    ]
    timer.observe(final)
    timings = timer.timings(Counts(100, 6))
    assert (timings["cache_n"], timings["prompt_n"], timings["prompt_ms"]) == (10, 90, 2000)
    assert timings["prompt_per_second"] == (90 + 20 + 20) / 2


@pytest.mark.parametrize("metrics", [None, output(0.0, 5.0, 6.0).metrics])
def test_nothing_is_made_up_without_statistics(metrics):
    timer, final = Timer(), output(1, 2, 3)
    final.metrics = metrics
    timer.observe(final)
    assert timer.timings(Counts(4, 4)) is None


def wrapped_stream(last_event, enabled=True):
    """Each event of an audio route, with how many engine outputs had been read when it was sent."""
    produced = []

    async def outputs():
        for result in output(1, 2, 2, finished=False), output(1, 2, 3):
            result.prompt_token_ids, result.encoder_prompt_token_ids = [7] * 4, None
            result.metrics.num_generation_tokens = len(produced) + 1
            produced.append(result)
            yield result

    async def stream(results):
        async for _ in results:
            yield 'data: {"choices":[{"text":"}"}]}\n\n'
        yield f"data: {json.dumps(last_event, separators=(',', ':'))}\n\n"
        yield "data: [DONE]\n\n"

    async def collect():
        timer = SpeechTimer([outputs()], enabled)
        events = timer.timed_stream(stream)(*timer.generators)
        return [(len(produced), event) async for event in events]

    return asyncio.run(collect())


def test_a_stream_is_not_delayed_and_only_its_last_event_changes():
    events = wrapped_stream({"choices": []})
    assert [(n, "timings" in event) for n, event in events] == [
        (1, False),
        (2, False),
        (2, True),
        (2, False),
    ]
    assert json.loads(events[2][1].removeprefix("data: "))["timings"]["predicted_per_second"] == 1
    assert events[3][1] == "data: [DONE]\n\n"


@pytest.mark.parametrize(("last", "enabled"), [({"error": {}}, True), ({"choices": []}, False)])
def test_no_timings_after_an_error_or_when_they_are_off(last, enabled):
    assert ["timings" in event for _, event in wrapped_stream(last, enabled)] == [False] * 4


@pytest.mark.parametrize(
    ("include_usage", "per_token", "expected"),
    [
        (False, None, [None, 5]),
        (True, None, [None, None, 5]),
        (True, True, [None, 5, 5]),
    ],
)
def test_choices_that_end_in_one_output_are_counted_once(include_usage, per_token, expected):
    final = output(1, 2, 5)
    final.prompt_token_ids, final.encoder_prompt_token_ids = [7] * 4, None
    final.outputs = [CompletionOutput(index, "", [7], None, None) for index in range(2)]
    request = CompletionRequest(prompt="Hi", n=2, timings_per_token=per_token)
    timer = ChunkTimer(SimpleNamespace(enable_timings=True), request, include_usage)
    chunks = [CompletionStreamResponse(model="m", choices=[]) for _ in expected]
    timer.add_to_finish_chunk(chunks[0], final, generated=2)
    timer.add_to_finish_chunk(chunks[1], final, generated=3)
    if include_usage:
        timer.add_to_usage_chunk(chunks[2])
    sent = [json.loads(chunk.model_dump_json(exclude_unset=True)) for chunk in chunks]
    assert [each.get("timings", {}).get("predicted_n") for each in sent] == expected
    assert (sent[-1]["timings"]["prompt_n"], sent[-1]["timings"]["predicted_per_second"]) == (4, 1)


def test_closing_what_is_observed_closes_the_engines_generator():
    async def outputs():
        yield output(1, 2, 2, finished=False)
        yield output(1, 2, 3)

    async def read_one_and_close(generator):
        (observed,) = observe_each([generator], Timer())
        await anext(observed)
        await observed.aclose()
        return [rest async for rest in generator]

    assert asyncio.run(read_one_and_close(outputs())) == []


def test_a_renamed_argument_upstream_fails_at_import():
    with pytest.raises(TypeError, match="to take context"):
        timed_stream(lambda self, request, results: None)
