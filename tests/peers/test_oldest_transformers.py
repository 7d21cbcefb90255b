"""`quantize` calls Transformers' internals, which change within the range that vLLM allows."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from peers import path_with

TESTS = Path(__file__).parents[1] / "engine" / "test_quantize_default.py"


@pytest.mark.long
def test_quantize_calibrates_and_writes_what_the_oldest_transformers_reads():
    env = os.environ | path_with("oldest_transformers")
    program = "import transformers; print(transformers.__version__)"
    version = subprocess.check_output([sys.executable, "-c", program], env=env, text=True).strip()
    requirements = map(Requirement, metadata.requires("vllm"))
    (allowed,) = (entry.specifier for entry in requirements if entry.name == "transformers")
    assert f">={version}" in map(str, allowed), "Update oldest_transformers.txt."

    command = [sys.executable, "-m", "pytest", "-q", TESTS, "-k", "everyone_reads"]
    subprocess.run(command, env=env, check=True)
