"""`LLM` among threads, interrupts and errors. The checks are in `stressed_host.py`."""

import os
import re
import subprocess
import sys

import pytest

import stressed_host
from checkpoints import llama
from matrix import long


@pytest.fixture(scope="module", params=[20, long(1000)], ids="{}-interrupts".format)
def log(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stressed-host")
    model = llama()
    model.config.max_position_embeddings = 4096
    model.save_pretrained(folder)
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with (folder / "log").open("w") as file:
        command = [sys.executable, stressed_host.__file__, folder, str(request.param)]
        subprocess.run(command, env=os.environ | env, stdout=file, stderr=file, timeout=3000)
    return (folder / "log").read_text(errors="replace")


@pytest.mark.parametrize("name", stressed_host.NAMES)
@pytest.mark.parametrize("place", stressed_host.PLACES)
def test_with_the_engine_in(log, place, name):
    _, *parts = re.split(r"(?m)^CHECK (.*)\n", log)
    part = dict(zip(parts[::2], parts[1::2], strict=True)).get(f"{place} {name}")
    assert part is not None, log[-8000:]
    assert "\nPASSED\n" in part, part[-8000:]
