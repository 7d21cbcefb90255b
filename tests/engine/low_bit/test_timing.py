"""Triton's real `do_bench_cudagraph` under our stopwatch. Without a GPU, CUDA is simulated."""

import contextlib
import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton.testing

from low_bit import DEVICE
from vllm_gemlite.gemm import timing
from vllm_gemlite.gemm.device import Gpu


class SimulatedCuda:
    """A clock in milliseconds, which launches advance: at once, or when their graph is replayed."""

    def __init__(self):
        self.now, self.capturing = 0.0, None

    def launch(self, milliseconds):
        if self.capturing is None:
            self.now += milliseconds + 1  # An eager launch waits for Python.
        else:
            self.capturing.append(milliseconds)

    def graph_object(self):
        launches = []
        return SimpleNamespace(
            launches=launches, replay=lambda: setattr(self, "now", self.now + sum(launches))
        )

    @contextlib.contextmanager
    def capture(self, graph):
        self.capturing = graph.launches
        yield
        self.capturing = None

    def event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda later: later.time - event.time)
        event.record = lambda: setattr(event, "time", self.now)
        return event


def test_it_gives_the_seconds_for_one_layer_within_a_graph():
    # The testbed replaces this function, so take it from a fresh copy of its module.
    spec = importlib.util.find_spec("triton.testing")
    spec.loader.exec_module(real := importlib.util.module_from_spec(spec))
    cuda = SimulatedCuda()
    with (
        mock.patch.object(triton.testing, "do_bench_cudagraph", real.do_bench_cudagraph),
        mock.patch.multiple(
            torch.cuda,
            CUDAGraph=cuda.graph_object,
            graph=cuda.capture,
            Event=cuda.event,
            Stream=mock.DEFAULT,
            stream=mock.DEFAULT,
            synchronize=mock.DEFAULT,
        ),
    ):
        assert timing.time_with_cuda_graph(cuda.launch, [0.01, 0.03]) == pytest.approx(20e-6)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_on_a_gpu_it_replays_each_copy():
    copies = [torch.zeros(1, device=DEVICE) for _ in range(2)]
    assert timing.time_with_cuda_graph(lambda each: each.add_(1), copies) > 0
    assert copies[0] == copies[1] > 10


def test_the_copies_between_two_turns_of_one_overflow_the_cache():
    gpu = Gpu("", 90, 132, 50 << 20)
    for size in 8 << 20, 56 << 20, 300 << 20:
        assert (timing.copies_needed(size, gpu) - 1) * size >= 2 * gpu.l2_bytes
