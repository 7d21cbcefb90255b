"""The bundle for a bare H100, and the benchmark's arithmetic. Nothing is timed."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import triton

from peers import path_with

BENCHMARKS = Path(__file__).parents[2] / "benchmarks" / "gpu"
LIBRARIES = ["vllm/_C_stable_libtorch.abi3.so", "vllm/_moe_C_stable_libtorch.abi3.so"]


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder, packages = tmp_path_factory.mktemp("bundle"), Path(os.environ["PEERS"], "bundle")
    command = [sys.executable, BENCHMARKS / "bundle.py", folder / "bundle.tar.gz", packages]
    subprocess.run(command, check=True, env=os.environ | path_with("fatbin"))
    archives = list(folder.iterdir())
    assert len(archives) == 3
    for archive in archives:
        assert archive.stat().st_size < 60 << 20
        subprocess.run(["tar", "xf", archive], cwd=folder, check=True)
    return folder / "gpu-bundle"


def images(library, kind):
    """How many images the library has for each architecture, by NVIDIA's own tool."""
    command = [triton.knobs.nvidia.cuobjdump.path, f"--list-{kind}", library]
    return re.findall(r"\.sm_(\w+)\.", subprocess.check_output(command, text=True))


@pytest.mark.long
@pytest.mark.parametrize("library", LIBRARIES)
def test_the_bundle_keeps_all_of_vllms_code_for_an_h100(bundle, library):
    whole, cut = metadata.distribution("vllm").locate_file(library), bundle / "packages" / library
    before, after = images(whole, "elf"), images(cut, "elf")
    assert "90" in before
    for architecture in "90", "90a":
        assert after.count(architecture) == before.count(architecture)
    assert len(after) < len(before) / 2
    assert images(cut, "ptx")


@pytest.mark.long
def test_it_has_the_wheels_triton_and_packages_for_python_3_12(bundle):
    (carried,) = metadata.distributions(name="triton", path=[str(bundle / "packages")])
    assert carried.version == metadata.version("triton")
    ptxas = bundle / "packages" / "triton" / "backends" / "nvidia" / "bin" / "ptxas"
    assert triton.knobs.nvidia.ptxas.version in subprocess.getoutput(f"{ptxas} --version")
    assert (bundle / "packages" / "humming" / "csrc").is_dir()
    assert list((bundle / "packages" / "msgspec").glob("*.cpython-312-*.so"))


@pytest.mark.long
def test_its_steps_run_from_its_own_files_and_a_failed_one_stops_no_other(bundle, tmp_path):
    # The other packages are for Python 3.12, and the stock kernels cannot run here.
    for each in (bundle / "packages").iterdir():
        if each.name != "vllm_gemlite":
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    (bundle / "sitecustomize.py").write_text("import sys; sys.modules['vllm'] = None\n")
    env = {
        "PYTHON": sys.executable,
        "PYTHONPATH": "",
        "OUT": str(tmp_path),
    }
    env |= {"STEPS": "tests race experts", "MINUTES": "60"}
    env |= {"PYTEST_ADDOPTS": "-k overflow_the_cache"}

    command = [bundle / "run.sh", "--check", "--shapes", "128x64"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    summary = json.loads((tmp_path / "summary.json").read_text())
    passed = {name for name, job in summary.items() if job["outcome"] == "passed"}
    assert passed == {"test_int4_tuning", "check-this-wheel", "layers"}, done.stdout
    assert summary["check-marlin"]["outcome"] == "failed"
    assert "Unpack gpu-bundle-experts.tar.gz" in done.stdout
    assert "Unpack gpu-bundle-triton.tar.xz" in done.stdout
    assert done.returncode == 1
    for kernel in "this wheel", "16-bit matmul":
        assert f"128x64 {kernel}: right" in done.stdout


@pytest.mark.long
def test_gemlites_kernels_race_as_patched_and_as_released():
    racers = ["gemlite's kernels", "released", "released, our tiles"]
    command = [sys.executable, BENCHMARKS / "layer_speed.py", "--check", "--autotune", "off"]
    command += ["--shapes", "128x64", "--kernels", *racers]
    output = subprocess.check_output(command, env=os.environ | path_with("gemlite"), text=True)
    assert re.findall("128x64 (.*): right", output) == racers


def test_a_job_that_overruns_is_ended_with_its_children_and_the_others_are_recorded(tmp_path):
    from jobs import Jobs

    hangs = (
        "import subprocess as s; child = s.Popen(['sleep', '600']); print(child.pid); child.wait()"
    )
    commands = {"hangs": ["-c", hangs], "fails": ["-c", "1 / 0"], "passes": ["-c", "pass"]}
    assert Jobs(tmp_path).run(commands, seconds=8) == {"passes"}
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [summary[name]["outcome"] for name in commands] == ["out of time", "failed", "passed"]
    child = int((tmp_path / "hangs.log").read_text())
    with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        psutil.Process(child).wait(10)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("few", "many", "unpatched", "verdict"),
    [
        (12, 9, 20, None),
        (11.5, 9, 20, "1.15x the fastest stock kernel at 16 rows, where the goal is 1.20x"),
        (12, 8.5, 20, "0.85x the fastest stock kernel at 256 rows, where the goal is 0.90x"),
        (12, 9, 19, "fixes cost 5.3%"),
    ],
)
def test_the_benchmark_judges_by_the_whole_block(capsys, few, many, unpatched, verdict):
    from layer_speed import OURS, PATCHED, SAME_TILES, report_on
    from vllm_gemlite.bench.race import BATCHES, Checked, Timing
    from vllm_gemlite.bench.shapes import LLAMA_8B

    def result(kernel, shape, *times):
        timings = [
            Timing(kernel, "", rows, times[0] if rows <= 16 else times[-1], 1) for rows in BATCHES
        ]
        return Checked(kernel, shape, timings)

    times = {
        OURS: [10],
        "marlin": [few, many],
        "machete": [30],
        PATCHED: [20],
        SAME_TILES: [unpatched],
    }
    results = [result(kernel, shape, *each) for kernel, each in times.items() for shape in LLAMA_8B]
    # A kernel that ran on some layers only cannot be compared.
    assert report_on([*results, result("humming", LLAMA_8B[0], 1)]) == (verdict is None)
    assert (verdict or "1.20x") in capsys.readouterr().out
