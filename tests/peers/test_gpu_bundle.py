"""The bundle for a bare GPU machine, and the benchmark's arithmetic. Nothing is timed."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks" / "gpu"

WITHOUT_VLLM = "import sys; sys.modules['vllm'] = None\n"


def test_the_bundle_is_small_and_runs_without_vllm(tmp_path):
    packages = Path(os.environ["PEERS"], "bundle")
    archive = tmp_path / "bundle.tar.gz"
    subprocess.run([sys.executable, BENCHMARKS / "bundle.py", archive, packages], check=True)
    with tarfile.open(archive) as bundle:
        assert sum(member.size for member in bundle) < 60e6
        bundle.extractall(tmp_path, filter="data")
    (tmp_path / "gpu-bundle" / "sitecustomize.py").write_text(WITHOUT_VLLM)
    # The rest of these tests run from the repository.
    for name in "sweep", "op", "tuning":
        (tmp_path / "gpu-bundle" / "low_bit" / f"test_{name}.py").unlink()
    env = {
        "PYTHON": sys.executable,
        "PYTEST_ADDOPTS": "-k keep_apart",
        "OUT": str(tmp_path / "out"),
    }

    command = [tmp_path / "gpu-bundle" / "run.sh", "--check", "--shapes", "128x64"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout
    assert "1 passed" in done.stdout
    for kernel in "this wheel", "released", "released, our tiles", "16-bit matmul":
        assert f"128x64 {kernel}: right" in done.stdout
    assert "marlin" not in done.stdout


@pytest.mark.parametrize(
    ("marlin", "unpatched", "verdict"),
    [(12, 10, None), (10.5, 10, "1.05x the fastest stock kernel"), (12, 9.5, "fixes cost 5.3%")],
)
def test_the_benchmark_judges_by_the_whole_block(monkeypatch, capsys, marlin, unpatched, verdict):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from layer_speed import BATCHES, OURS, SAME_TILES, Timing, report_on

    times = {OURS: 10, "marlin": marlin, "machete": 30, SAME_TILES: unpatched}
    timings = [
        Timing(kernel, shape, rows, microseconds, 1)
        for kernel, microseconds in times.items()
        for shape in ("a", "b")
        for rows in BATCHES
    ]
    # A kernel that ran on some layers only cannot be compared.
    assert report_on([*timings, Timing("humming", "a", 1, 1, 1)]) == (verdict is None)
    assert (verdict or "marlin 1.20x") in capsys.readouterr().out
