"""A host that does to its `LLM` what applications do: threads, Ctrl-C and calls that fail.

It runs every check with the engine in its own process, and then with the engine in the host's.
Its arguments are a model's folder, and at how many points to interrupt a call.
"""

import contextlib
import faulthandler
import gc
import itertools
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from vllm import LLM, SamplingParams

from server import UNIPROC

PLACES = ["own-process", "host-process"]
PROMPTS = [{"prompt_token_ids": [(37 * k + 11 * n) % 250 + 3 for k in range(40)]} for n in range(8)]
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def greedy(tokens=3, **options):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)


def endless(**options):
    return SamplingParams(max_tokens=4000, ignore_eos=True, **options)


def generate(llm, prompts, params=None):
    outputs = llm.generate(prompts, params or greedy(), use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def tokens_of(outputs):
    return [token for output in outputs for token in output.outputs[0].token_ids]


def is_in_host_process():
    return os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0"


def assert_nothing_is_left(llm):
    processor = llm.llm_engine.output_processor
    assert not llm.llm_engine.has_unfinished_requests()
    assert (processor.request_states, processor.parent_requests) == ({}, {})


def assert_works(llm, expected):
    assert_nothing_is_left(llm)
    assert generate(llm, PROMPTS[7], greedy(1)) == [expected[7][:1]]
    assert llm.reset_prefix_cache(), "A request still holds blocks in the core."


def many_threads_on_a_fresh_llm(llm):
    """Return each prompt's tokens, which the other checks compare with."""
    start = threading.Barrier(len(PROMPTS) + 1)

    def work(number):
        start.wait()
        prompt = PROMPTS[number]
        ways = [
            lambda: tokens_of(llm.stream(prompt, greedy())),
            lambda: tokens_of(llm.generate(prompt, greedy(), use_tqdm=False)),
        ]
        return [ways[(number + turn) % 2]() for turn in range(4)]

    def meddle():
        start.wait()
        for _ in range(8):
            llm.reset_prefix_cache()
            llm.stream(PROMPTS[0], endless())
            with pytest.raises(Exception, match="out of vocabulary"):
                generate(llm, [PROMPTS[0], {"prompt_token_ids": [10**6]}], endless())

    with ThreadPoolExecutor(start.parties) as pool:
        meddling = pool.submit(meddle)
        results = list(pool.map(work, range(len(PROMPTS))))
        meddling.result()
    expected = [generate(llm, prompt)[0] for prompt in PROMPTS]
    assert len({tuple(tokens) for tokens in expected}) == len(PROMPTS)
    assert results == [[tokens] * 4 for tokens in expected]
    return expected


@check
def enqueued_requests_wait_for_their_own_call(llm, expected):
    llm.enqueue(PROMPTS[:2], greedy(), use_tqdm=False)
    assert generate(llm, PROMPTS[2], greedy(9))[0][:3] == expected[2]
    assert [tokens_of([each]) for each in llm.wait_for_completion(use_tqdm=False)] == expected[:2]


@check
def a_host_may_step_the_engine_and_abort_requests(llm, expected):
    engine, outputs = llm.llm_engine, []
    stream = llm.stream(PROMPTS[0], endless())
    engine.add_request("mine", PROMPTS[1], greedy())
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert {each.request_id for each in outputs} == {"mine"}
    assert tokens_of(outputs[-1:]) == expected[1]
    engine.abort_request([next(stream).request_id])
    assert len(list(stream)) < 4000


@check
def ctrl_c_at_a_terminal_aborts_one_call(llm, expected):
    """A terminal signals the whole process group, with the engine's processes."""
    calls = [
        lambda: generate(llm, PROMPTS * 40, endless()),
        lambda: list(llm.stream(PROMPTS[0], endless(n=300))),
    ]
    for call, delay in itertools.product(calls, [0.001, 0.004, 0.02, 0.2]):
        bystander = llm.stream(PROMPTS[1], greedy())
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Timer(delay, os.killpg, [0, signal.SIGINT]).start()
            call()
        assert tokens_of(bystander) == expected[1]
        assert_works(llm, expected)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@check
def ctrl_c_aborts_a_call_that_waits_for_its_turn(llm, expected):
    def keep_the_engine_busy():
        busy.release()
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)

    busy = threading.Semaphore(0)
    for call in generate, lambda *arguments: list(LLM.stream(*arguments)):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Thread(target=llm.llm_engine.run, args=[keep_the_engine_busy]).start()
            busy.acquire()
            call(llm, PROMPTS[0], endless())
        assert_works(llm, expected)


@contextlib.contextmanager
def at_point(point, interrupt):
    """Call `interrupt` at one of the points where Python runs signal handlers, counted from 0."""
    points = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(points) == point:
            sys.setprofile(None)
            interrupt()

    sys.setprofile(profile)
    try:
        yield points
    finally:
        sys.setprofile(None)


def interrupt_all_over(llm, expected, interrupt, error):
    """Interrupt both kinds of call at points spread over their length."""
    calls = [
        lambda: generate(llm, PROMPTS[:2], greedy(2)),
        lambda: list(llm.stream(PROMPTS[2], SamplingParams(n=2, max_tokens=2, ignore_eos=True))),
    ]
    for call in calls:
        with at_point(-1, interrupt) as points:
            call()
        length, tries, caught = next(points), int(sys.argv[2]), []
        for point in range(1, length, max(1, length // tries)):
            try:
                with at_point(point, interrupt):
                    call()
            except error as raised:
                caught.append(raised)  # As a REPL does, which keeps the call's frames alive.
            try:
                assert_works(llm, expected)
            except BaseException as failure:
                raise failure from caught[-1]
        assert len(caught) > min(tries, length) / 2


@check
def ctrl_c_as_the_reading_begins_aborts_the_stream(llm, expected):
    for point in range(1, 6):
        streams = [llm.stream(PROMPTS[2], endless())]
        interrupted = at_point(point, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt) as kept, interrupted:
            list(streams.pop())
        streams.clear()
        assert kept.tb is not None
        assert_works(llm, expected)


@check
def ctrl_c_as_a_stream_is_dropped_aborts_it(llm, expected):
    """The last check shows that such a stream does not keep the engine either."""
    for point in range(1, 8):
        streams = [llm.stream(PROMPTS[2], endless())]
        interrupted = at_point(point, lambda: signal.raise_signal(signal.SIGINT))
        with contextlib.suppress(KeyboardInterrupt), interrupted:
            del streams[0]
        assert_works(llm, expected)


@check
def ctrl_c_at_any_point_aborts_the_call(llm, expected):
    interrupt_all_over(llm, expected, lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt)


@check
def an_exception_at_any_point_aborts_the_call(llm, expected):
    """As when a library ends a call that has timed out."""

    class Cancelled(BaseException):
        pass

    def cancel(*_):
        raise Cancelled

    if is_in_host_process():  # Here, only those from a signal's handler can be held back.
        signal.signal(signal.SIGALRM, cancel)
        interrupt_all_over(llm, expected, lambda: signal.raise_signal(signal.SIGALRM), Cancelled)
    else:
        interrupt_all_over(llm, expected, cancel, Cancelled)


@check
def a_request_that_cannot_be_sent_leaves_nothing(llm, expected):
    core = llm.llm_engine.engine_core
    for call in generate, LLM.stream, LLM.enqueue:
        sends = [mock.DEFAULT, OSError("cannot send")]
        with (
            mock.patch.object(core, "add_request", wraps=core.add_request, side_effect=sends),
            pytest.raises(OSError, match="cannot send"),
        ):
            call(llm, PROMPTS[0], endless(n=12))
        assert_works(llm, expected)
    if not is_in_host_process():
        with pytest.raises(TypeError, match="not serializable"):
            generate(llm, PROMPTS[:2], [endless(), endless(extra_args={"x": object()})])


@check
def a_failing_progress_bar_aborts_the_call(llm, expected):
    def bar(items=None, **_):
        return items or 1 / 0

    with pytest.raises(ZeroDivisionError):
        llm.generate(PROMPTS, endless(), use_tqdm=bar)


@check
def a_step_that_fails_ends_every_request_with_its_error(llm, expected):
    engine = llm.llm_engine
    failing = [(engine.output_processor, "process_outputs")]
    if is_in_host_process():
        (model,) = llm.apply_model(lambda model: model)
        failing += [(model, "forward"), (model, "compute_logits")]
        failing += [(engine.engine_core.engine_core.scheduler, "_handle_stopped_request")]
    for owner, method in failing:
        bystander = llm.stream(PROMPTS[7], endless())
        with (
            mock.patch.object(owner, method, side_effect=MemoryError("no room")),
            pytest.raises(MemoryError, match="no room"),
        ):
            generate(llm, PROMPTS[:2])
        with pytest.raises(MemoryError, match="no room"):
            list(bystander)
        assert generate(llm, PROMPTS) == expected  # The cache lists no block that was not computed.
        assert_works(llm, expected)


@contextlib.contextmanager
def reported(place, name):
    print(f"\nCHECK {place} {name}", flush=True)
    faulthandler.dump_traceback_later(600, exit=True)
    try:
        yield
        print("\nPASSED", flush=True)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # What it has left in the engine would fail or stall the later checks.


def run_checks(model, place):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(place == "own-process"))
    # With "mp", the engine's process has a worker, which Ctrl-C reaches too.
    executor = UNIPROC if is_in_host_process() else "mp"
    options = {"max_num_seqs": 8, "max_model_len": 4096, "kv_cache_memory_bytes": 2**26}
    options |= {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True}
    with reported(place, "many_threads_on_a_fresh_llm"):
        llm = LLM(model, **options, block_size=32, distributed_executor_backend=executor)
        expected = many_threads_on_a_fresh_llm(llm)
    for each in CHECKS:
        with reported(place, each.__name__):
            each(llm, expected)
            assert_works(llm, expected)
    with reported(place, "the_engine_goes_with_the_llm"):
        engine = weakref.ref(llm.llm_engine)
        del llm
        gc.unfreeze()
        gc.collect()
        assert engine() is None


NAMES = [
    "many_threads_on_a_fresh_llm",
    *(each.__name__ for each in CHECKS),
    "the_engine_goes_with_the_llm",
]


def main(model):
    import vllm.v1.worker.gpu_worker  # noqa: F401

    import tiny_models

    tiny_models.register(["LlamaForCausalLM"])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    for place in PLACES:
        if not (child := os.fork()):
            os.setsid()
            return run_checks(model, place)
        os.waitpid(child, 0)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
    return None


if __name__ == "__main__":
    main(sys.argv[1])
