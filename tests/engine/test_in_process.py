"""vLLM inside another application: its streams and its logging."""

import asyncio
import gc
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams

from matrix import long

PROMPTS = ["The capital of France is", "1, 2, 3, 4,", "def add(a, b):", "Once upon a time"]


def greedy(tokens=8, **options):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)


@pytest.fixture(scope="module")
def llm(application):
    return application.llm


@pytest.fixture(scope="module")
def expected(llm):
    return [output.outputs[0].text for output in llm.generate(PROMPTS, greedy(), use_tqdm=False)]


def text_of(outputs):
    return "".join(output.outputs[0].text for output in outputs)


def test_the_manuals_example_ran_to_its_end(application):
    assert application.llm.model_config.max_model_len == 4096
    assert (application.output.prompt, application.output.finished) == (PROMPTS[1], True)


def test_the_hosts_log_goes_on(application):
    logging.getLogger("host").warning("after the engine")
    assert application.host_log.read_text() == "after the engine\n"
    assert logging._handlers["host"] in [reference() for reference in logging._handlerList]


def test_a_stream_gives_generates_text_token_by_token_inside_an_event_loop(llm, expected):
    async def host():
        return list(llm.stream(PROMPTS[0], params))

    params = greedy()
    outputs = asyncio.run(host())
    assert text_of(outputs) == expected[0]
    assert [len(output.outputs[0].token_ids) for output in outputs] == [1] * 8
    assert [output.finished for output in outputs] == [False] * 7 + [True]
    assert params == greedy()


def test_streams_in_one_thread_keep_apart_from_each_other_and_from_generate(llm, expected):
    streams = [llm.stream(prompt, greedy()) for prompt in PROMPTS[:2]]
    firsts = [next(stream) for stream in streams]
    llm.enqueue(PROMPTS[2], greedy(2), use_tqdm=False)
    assert text_of([firsts[1], *streams[1]]) == expected[1]
    (enqueued,) = llm.wait_for_completion(use_tqdm=False)
    assert expected[2].startswith(enqueued.outputs[0].text)

    with llm.stream(PROMPTS[1], greedy(4000)) as endless:
        assert text_of(llm.generate(PROMPTS[3], greedy(), use_tqdm=False)) == expected[3]
        assert text_of(next(endless) for _ in range(8)) == expected[1]
    assert text_of([firsts[0], *streams[0]]) == expected[0]


def test_the_first_stream_waits_for_the_step_of_a_generate_in_another_thread(application):
    seen = application.first_stream
    assert not seen.shared_a_step
    assert (text_of(seen.generated), text_of(seen.streamed)) == (" 5", " Paris.")


@pytest.mark.parametrize("rounds", [1, long(4)])
def test_streams_in_many_threads_keep_apart_beside_generate(llm, expected, rounds):
    def generate_one_by_one():
        return [text_of(llm.generate(prompt, greedy(), use_tqdm=False)) for prompt in PROMPTS]

    with ThreadPoolExecutor(7) as pool:
        generated = pool.submit(generate_one_by_one)
        streamed = pool.map(lambda prompt: text_of(llm.stream(prompt, greedy())), PROMPTS * rounds)
        assert list(streamed) == expected * rounds
        assert generated.result() == expected


def test_chats_and_beam_searches_in_threads_keep_apart(llm):
    def chat(prompt):
        return text_of(llm.chat([{"role": "user", "content": prompt}], greedy(2), use_tqdm=False))

    def search(prompt):
        (output,) = llm.beam_search([{"prompt": prompt}], BeamSearchParams(2, max_tokens=2))
        return output.sequences[0].text

    calls = [(call, prompt) for call in (chat, search) for prompt in PROMPTS[:2]]
    with ThreadPoolExecutor(len(calls)) as pool:
        together = [pool.submit(*each) for each in calls]
    assert [each.result() for each in together] == [call(prompt) for call, prompt in calls]


def test_the_engine_can_be_called_from_inside_its_own_step(llm, expected, monkeypatch):
    """A signal handler or a statistics logger may do that."""
    engine, seen = llm.llm_engine, []
    get_output = engine.engine_core.get_output

    def call_back():
        seen.append(engine.has_unfinished_requests())
        return get_output()

    monkeypatch.setattr(engine.engine_core, "get_output", call_back)
    assert text_of(llm.generate(PROMPTS[0], greedy(), use_tqdm=False)) == expected[0]
    assert set(seen) == {True}


@pytest.mark.parametrize("how", ["close", "drop", "close from another thread", "never read"])
def test_ending_a_stream_aborts_its_request(llm, how):
    stream = llm.stream("Hello", greedy(4000))
    if how != "never read":
        next(stream)
    if how == "drop":
        del stream
        gc.collect()
    elif how == "close from another thread":
        with ThreadPoolExecutor(1) as pool:
            reader = pool.submit(list, stream)
            stream.close()
            assert len(reader.result(60)) < 100
    else:
        stream.close()
        assert list(stream) == []
    assert llm.llm_engine.get_num_unfinished_requests() == 0
    list(llm.stream("Hello", greedy(4)))
    (running,) = (m for m in llm.get_metrics() if m.name == "vllm:num_requests_running")
    assert running.value == 0


def test_several_choices_a_stop_string_and_a_length_beyond_32_bits(llm):
    outputs = list(llm.stream("Hi", SamplingParams(n=2, max_tokens=3, ignore_eos=True)))
    assert sorted(c.index for output in outputs for c in output.outputs) == [0] * 3 + [1] * 3
    assert text_of(llm.stream(PROMPTS[1], greedy(sys.maxsize, stop="7"))) == " 5, 6, "


def test_a_bad_request_raises_at_once_and_spoils_nothing(llm, expected):
    with pytest.raises((ValueError, VLLMValidationError), match="out of vocabulary"):
        llm.stream({"prompt_token_ids": [10**6]})
    with pytest.raises(TypeError, match="one prompt"):
        llm.stream(PROMPTS)
    assert text_of(llm.stream(PROMPTS[0], greedy())) == expected[0]
