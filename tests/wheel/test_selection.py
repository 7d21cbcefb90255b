"""The gate's choice among the real upstream's tests."""

import re
from dataclasses import replace

from vllm_fork.build import wheel
from vllm_fork.gate import selection, settings


def test_the_series_brings_its_tests_and_a_gpu_adds_more(fork):
    applied = wheel.apply(fork.load())["vllm"]
    rules = replace(settings.load(fork.patchset), standing=(), gpu=())
    on_cpu, on_gpu = (selection.choose(applied, rules, fork.root, gpu) for gpu in (False, True))
    assert on_cpu.upstream["tests/engine/test_arg_utils.py"].startswith("bears on vllm/")
    assert on_cpu.users.keys() == {change.path for change in applied.changes}
    reached = {path for path, users in on_cpu.users.items() if users & on_cpu.upstream.keys()}
    assert len(reached) > 0.8 * len(on_cpu.users)

    def start_an_engine(files):
        texts = (applied.read(path)[0] for path in files)
        return any(re.search(rb"RemoteOpenAIServer\(|\bvllm_runner", text) for text in texts)

    assert not start_an_engine(on_cpu.upstream)
    assert start_an_engine(on_gpu.upstream)
    assert "tests/engine/low_bit/test_sweep.py" in on_gpu.own
