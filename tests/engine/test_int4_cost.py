"""The int4 kernel's targets, counted from its machine code. One careless edit can double them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton

PROGRAM = Path(__file__).parents[2] / "benchmarks" / "gpu" / "kernel_cost.py"
ARCHITECTURES = [80, 86, 89, 90]
LLAMA_8B = {(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)}


def kernel_cost(*options):
    command = [sys.executable, PROGRAM, *map(str, options)]
    env = os.environ | {"TRITON_DISABLE_LINE_INFO": "1"}
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(([90], ["bfloat16"]), id="h100"),
        pytest.param((ARCHITECTURES, ["bfloat16", "float16"]), id="all", marks=pytest.mark.long),
    ],
)
def costs(request, tmp_path_factory):
    (architectures, dtypes), folder = request.param, tmp_path_factory.mktemp("cubins")
    options = "--group", 128, "--arch", *architectures, "--dtype", *dtypes
    done = kernel_cost("--json", "--cubins", folder, *options)
    assert done.returncode == 0, done.stderr[-4000:]
    rows = json.loads(done.stdout)
    assert len(rows) == len(architectures) * len(dtypes) * 3 * len(LLAMA_8B) * 3
    assert {(row["k"], row["n"]) for row in rows} == LLAMA_8B
    assert {Path(row["cubin"]).parent for row in rows} == {folder}
    return rows


def test_instructions_for_each_weight(costs):
    for row in costs:
        limit = 2.8 if row["zeros"] == "symmetric" else 3.0
        # Below 1, the loop could not even mask and scale its weights: the count would be wrong.
        assert 1 < row["instructions_per_weight"] <= limit, row


def test_one_launch_with_no_conversions_spills_blocking_loads_or_float_atomics(costs):
    for row in costs:
        faults = "loop_conversions", "spill_bytes", "loop_blocking_loads", "float_atomics"
        assert (row["launches"], *(row[key] for key in faults)) == (1, 0, 0, 0, 0), row


def test_the_loop_is_as_long_by_another_tools_listing(costs):
    row = next(row for row in costs if row["arch"] == 90)
    listing = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-sass", row["cubin"]], text=True
    )
    jumps = re.findall(r"/\*(\w{4})\*/.*BRA 0x(\w+)", listing)
    lengths = [(int(here, 16) - int(there, 16)) // 16 + 1 for here, there in jumps]
    assert row["loop_instructions"] in lengths
    # In each step of the first default tile, a thread takes 64 weights.
    assert row["instructions_per_weight"] == pytest.approx(row["loop_instructions"] / 64, abs=1e-3)


def test_the_counts_would_see_each_fault(tmp_path):
    """A kernel with all of them, so that none of the zeros above is a blind pattern's."""
    (tmp_path / "faulty.py").write_text(FAULTY)
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(PROGRAM.parent)}
    found = subprocess.check_output([sys.executable, tmp_path / "faulty.py"], env=env)
    assert all(json.loads(found).values()), found


FAULTY = """
import json, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from machine_code import MachineCode

@triton.jit
def faulty(codes, x, out, steps):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros([64, 64], tl.float32)
    for step in range(steps):
        weights = tl.load(codes + step * 4096 + at).to(tl.float16)
        total = tl.dot(weights, tl.load(x + step * 4096 + at), total)
    tl.atomic_add(out + at, total)

types = {"codes": "*i32", "x": "*fp16", "out": "*fp32", "steps": "i32"}
options = {"num_stages": 1, "maxnreg": 32}
source = triton.compiler.ASTSource(faulty, types)
kernel = triton.compile(source, GPUTarget("cuda", 80, 32), options)
print(json.dumps(MachineCode.read(kernel.asm["cubin"]).faults()))
"""


@pytest.mark.long
def test_the_table_and_a_bad_option(tmp_path):
    done = kernel_cost(
        "--arch", 120, "--dtype", "float16", "--zeros", "float", "--rows", 1, "--cubins", tmp_path
    )
    assert re.fullmatch(r"arch .*\nsm_120 +float16 +float +128 +\d\.\d\d +1 +0\n", done.stdout)
    done = kernel_cost("--rows", 0)
    assert (done.returncode, done.stdout) == (2, "")
    assert "at least 1 row" in done.stderr
