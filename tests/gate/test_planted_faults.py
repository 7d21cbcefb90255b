"""The gate can fail: upstream's tests alone catch each of these patches to the real vLLM."""

import difflib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tomlkit

from vllm_fork.patchset.fork import Fork
from vllm_fork.sync import store

ROOT = Path(__file__).parents[2]
FAULTS = {
    "serving": (
        "vllm/entrypoints/openai/completion/serving.py",
        "self._raise_if_error(output.finish_reason, request_id)",
        "pass",
        "tests/entrypoints/unit_tests/openai/completion/test_completion_error.py",
    ),
    "argument parsing": (
        "vllm/engine/arg_utils.py",
        'if val == "" or val == "None":',
        'if val == "":',
        "tests/engine/test_arg_utils.py",
    ),
    "kernel selection": (
        "vllm/model_executor/kernels/linear/__init__.py",
        "overrides.get(quantization)",
        'overrides.get("default")',
        "tests/kernels/quantization/test_scaled_mm_kernel_selection.py",
    ),
}


def toolkit(folder, *args, status=0):
    command = [sys.executable, "-m", "vllm_fork", "-C", folder, *args]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def verdict(tmp_path_factory):
    """The verdict on one fork that has every fault."""
    folder = tmp_path_factory.mktemp("faults")
    pin, fork, diff = Fork.find(ROOT).pin("vllm"), folder / "fork", []
    for path, right, wrong, _ in FAULTS.values():
        source = store.ensure(pin).read(pin.commit, path).decode()
        assert right in source
        sides = (text.splitlines(True) for text in (source, source.replace(right, wrong, 1)))
        diff += difflib.unified_diff(*sides, path, path)
    (folder / "bad.diff").write_text("".join(diff))
    toolkit(ROOT, "init", "--empty", fork)
    toolkit(fork, "add", folder / "bad.diff")
    files = [tests for *_, tests in FAULTS.values()]
    chosen = {line.partition("\t")[0] for line in toolkit(fork, "gate", "--list").splitlines()}
    assert chosen >= set(files)
    settings = tomlkit.parse((fork / "patchset/gate.toml").read_text())
    settings.update(standing=files, gpu=[], minimum=1, related=0, retries=0)
    (fork / "patchset/gate.toml").write_text(tomlkit.dumps(settings))
    return json.loads(toolkit(fork, "gate", "--quick", "--jobs", "1", "--json", status=1))


@pytest.mark.parametrize("area", FAULTS)
def test_each_bad_patch_makes_a_test_regress(area, verdict):
    regressed = [test["test"] for test in verdict["tests"] if test["standing"] == "regressed"]
    assert any(name.startswith(f"{FAULTS[area][-1]}::") for name in regressed), regressed


def test_the_other_tests_pass(verdict):
    assert list(verdict["counts"]) == ["upstream"]
    counts = verdict["counts"]["upstream"]
    assert counts.get("passed", 0) + counts.get("passed_on_ours", 0) > counts["regressed"]
