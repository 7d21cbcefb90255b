"""The int4 kernel's check of itself, with planted faults, and the choice of its configs."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from low_bit import DEVICE
from low_bit.int4_sweep import is_right, random_layer
from vllm_gemlite.gemm import device, timing
from vllm_gemlite.gemm.deadline import Deadline
from vllm_gemlite.gemm.int4 import configs, counters, launch, op, self_check
from vllm_gemlite.gemm.int4.configs import Int4Config, Int4Problem
from vllm_gemlite.gemm.int4.tuning import Int4Tuner
from vllm_gemlite.gemm.tuning_cache import TuningCache

PROBLEM = Int4Problem(torch.float16, 24, 1024, 128, "integer")
DEFAULTS = [Int4Config(16), Int4Config(16, n=64)]
WHERE = torch.device(DEVICE)
REAL = launch.multiply


@pytest.fixture(autouse=True)
def no_plans():
    with mock.patch.dict(op.plans, clear=True):
        yield


@pytest.fixture
def one_round(monkeypatch):
    """For the tests in which a kernel does the same in every run."""
    monkeypatch.setattr(self_check, "ROUNDS", 1)


def choose(fault=REAL, rows=16, gpu=None, **options):
    tuner = Int4Tuner(gpu or device.current(), **options)
    with mock.patch.object(launch, "multiply", fault):
        return tuner.choose(self_check.Sample(PROBLEM, WHERE), rows), tuner


def default():
    return configs.defaults(16, device.current())[0]


def swapped_words(x, weights, *rest):
    words = weights.words.clone()
    words[0, 0, :2] = weights.words[0, 0, :2].flip(0)
    return REAL(x, weights._replace(words=words), *rest)


def no_bias(x, weights, _bias, *rest):
    return REAL(x, weights, None, *rest)


def dirty_counters(x, *rest):
    """No program then counts as the last. A count that is off by one would only be a race."""
    counters.take(1, x.device).fill_(100)
    return REAL(x, *rest)


def only_when_k_is_whole(x, weights, bias, config, gpu):
    output = REAL(x, weights, bias, config, gpu)
    return output * 2 if config.grid(len(x), PROBLEM, gpu).parts == 1 else output


def does_not_compile(*_):
    raise RuntimeError("at 97:19:\n  ^\nPassManager::run failed")


def on_run(number, change):
    runs = itertools.count(1)
    return lambda *args: change(REAL(*args)) if next(runs) == number else REAL(*args)


def last_bit(output):
    output.view(torch.int16)[0, 0] ^= 1
    return output


def stale():
    """As if the last program had read the partial sums of the run before."""
    outputs = []

    def multiply(*args):
        outputs.append(REAL(*args))
        return outputs[-2] if len(outputs) == 5 else outputs[-1]

    return multiply


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (swapped_words, "wrong by"),
        (no_bias, "wrong by"),
        (dirty_counters, "wrong by"),
        (only_when_k_is_whole, "wrong by"),
        (stale(), "wrong by"),
        (on_run(7, lambda output: output * torch.nan), "wrong by"),
        (on_run(7, last_bit), "not the same bits"),
        (does_not_compile, ": PassManager::run failed"),
    ],
    ids=["layout", "bias", "counters", "unsplit", "stale", "one NaN", "one bit", "compiler"],
)
def test_the_check_finds_a_planted_fault_and_leaves_nothing_behind(fault, message):
    config, tuner = choose(fault)
    assert config is None
    (found,) = tuner.faults
    assert found.startswith(PROBLEM.name)
    assert message in found
    assert choose()[0] == default()


def test_a_search_survives_variants_that_do_not_compile():
    with (
        mock.patch.object(self_check.Sample, "check"),
        mock.patch.object(timing, "time_with_cuda_graph", does_not_compile),
    ):
        config, tuner = choose(mode="max")
    assert config == default()
    assert set(tuner.faults) == {f"{PROBLEM.name}: PassManager::run failed"}


def test_past_the_deadline_nothing_is_measured_or_saved(tmp_path):
    cache = TuningCache(tmp_path, device.current())
    with mock.patch.object(self_check.Sample, "check"):
        _, tuner = choose(mode="max", cache=cache, deadline=Deadline(0))
    assert (tuner.sources, tuner.benchmarks) == ({"default": 1}, 0)
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_is_not_taken_for_a_fault():
    with pytest.raises(torch.OutOfMemoryError):
        choose(mock.Mock(side_effect=torch.OutOfMemoryError))


@pytest.mark.usefixtures("one_round")
def test_the_check_leaves_the_global_generator_alone():
    torch.manual_seed(1)
    expected = torch.rand(3, device=DEVICE)
    torch.manual_seed(1)
    choose()
    assert torch.equal(torch.rand(3, device=DEVICE), expected)


@pytest.mark.usefixtures("one_round")
def test_outside_an_engine_torch_stands_in_for_a_faulty_kernel_with_one_warning():
    weights, weight = random_layer(PROBLEM)
    x, bias = torch.randn(3, PROBLEM.k, device=DEVICE).half(), torch.randn(24, device=DEVICE).half()
    with (
        mock.patch.object(launch, "multiply", swapped_words),
        mock.patch.object(op.logger, "warning") as warning,
    ):
        for _ in range(2):
            assert is_right(op.linear(x, weights, bias), x, weight, bias)
    assert warning.call_count == 1


@pytest.mark.usefixtures("one_round")
def test_pdl_is_used_only_when_asked_for_from_sm_90_and_if_it_passes():
    if device.current().capability < 90:
        pytest.skip("needs sm_90")
    assert not choose()[0].pdl
    assert choose(pdl=True)[0].pdl
    assert not choose(pdl=True, gpu=replace(device.current(), capability=89))[0].pdl
    config, tuner = choose(lambda *a: no_bias(*a) if a[3].pdl else REAL(*a), pdl=True)
    assert (config.pdl, len(tuner.faults)) == (False, 1)


@pytest.mark.usefixtures("one_round")
def test_fast_times_the_defaults_once_and_a_search_replaces_its_result(tmp_path):
    def clock(layer, _copies):
        config = layer.keywords["config"]
        return 1 if config.warps == 8 else 2 if config.n == 64 else 3

    def how(mode):
        config, tuner = choose(mode=mode, cache=TuningCache(tmp_path, device.current()))
        return config, *tuner.sources, tuner.benchmarks

    with (
        mock.patch.object(configs, "defaults", return_value=DEFAULTS),
        mock.patch.object(self_check.Sample, "check"),
        mock.patch.object(timing, "time_with_cuda_graph", clock),
    ):
        assert how("fast") == (DEFAULTS[1], "tuned", 2)
        assert how("fast") == (DEFAULTS[1], "saved", 0)
        assert how("off") == (DEFAULTS[0], "default", 0)
        searched, source, _ = how("max")
        assert (searched.warps, source) == (8, "tuned")
        assert how("fast") == (searched, "saved", 0)


def test_with_no_memory_to_time_the_defaults_the_first_serves():
    with (
        mock.patch.object(configs, "defaults", return_value=DEFAULTS),
        mock.patch.object(self_check.Sample, "check"),
        mock.patch.object(timing, "time_with_cuda_graph", side_effect=torch.OutOfMemoryError),
    ):
        config, tuner = choose(mode="fast")
    assert (config, tuner.faults) == (DEFAULTS[0], [])


@pytest.mark.usefixtures("one_round")
def test_max_saves_the_quickest_variant_and_fast_uses_it_while_it_passes(tmp_path):
    def clock(layer, _copies):
        return 1 if layer.keywords["config"].warps == 8 else 2

    def how(mode, fault=REAL):
        config, tuner = choose(fault, mode=mode, cache=TuningCache(tmp_path, device.current()))
        return config.warps, *tuner.sources, bool(tuner.benchmarks), len(tuner.faults)

    with (
        mock.patch.object(configs, "defaults", return_value=DEFAULTS[:1]),
        mock.patch.object(timing, "time_with_cuda_graph", clock),
    ):
        assert how("fast") == (4, "default", False, 0)
        assert how("max") == (8, "tuned", True, 0)
        assert how("max") == how("fast") == (8, "saved", False, 0)
        assert how("off") == (4, "default", False, 0)
        with_8_warps = lambda *a: no_bias(*a) if a[3].warps == 8 else REAL(*a)  # noqa: E731
        assert how("fast", with_8_warps) == (4, "default", False, 1)
        (path,) = tmp_path.rglob("*.json")
        for damaged in "", "[]", path.read_text().replace('"n": 128', '"n": 96'):
            path.write_text(damaged)
            assert how("fast") == (4, "default", False, 0)
