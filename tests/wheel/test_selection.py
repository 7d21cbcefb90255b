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
    unused = {path for path, users in on_cpu.users.items() if users.isdisjoint(on_cpu.upstream)}
    # No test that runs without an engine imports these directly.
    assert {path.rpartition("/")[2] for path in unused} == {
        "api_router.py",
        "app_state.py",
        "batch_serving.py",
        "compressed_tensors_w4a4_mxfp4.py",
        "inc_wna16_scheme.py",
    }

    def start_an_engine(files):
        texts = (applied.read(path)[0] for path in files)
        return any(re.search(rb"RemoteOpenAIServer\(|\bvllm_runner", text) for text in texts)

    assert not start_an_engine(on_cpu.upstream)
    assert start_an_engine(on_gpu.upstream)
    assert "tests/engine/low_bit/test_sweep.py" in on_gpu.own
