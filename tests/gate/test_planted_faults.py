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
        "tests/entrypoints/openai/completion/test_completion_error.py",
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


@pytest.mark.parametrize("area", FAULTS)
def test_a_bad_patch_fails_the_gate(area, tmp_path):
    path, right, wrong, tests = FAULTS[area]
    pin, fork = Fork.find(ROOT).pin("vllm"), tmp_path / "fork"
    source = store.holding(pin).read(pin.commit, path).decode()
    sides = (text.splitlines(keepends=True) for text in (source, source.replace(right, wrong, 1)))
    (tmp_path / "bad.diff").write_text("".join(difflib.unified_diff(*sides, path, path)))
    toolkit(ROOT, "init", fork)
    toolkit(fork, "add", tmp_path / "bad.diff")
    assert f"{tests}\t" in toolkit(fork, "gate", "--list")
    settings = tomlkit.parse((fork / "patchset/gate.toml").read_text())
    settings.update(standing=[tests], gpu=[], minimum=1, related=0, retries=0)
    (fork / "patchset/gate.toml").write_text(tomlkit.dumps(settings))

    verdict = json.loads(toolkit(fork, "gate", "--json", status=1))

    assert list(verdict["counts"]) == ["upstream"]
    assert verdict["counts"]["upstream"]["regressed"] >= 1
    assert verdict["passed_on_both"] > verdict["counts"]["upstream"]["regressed"]
