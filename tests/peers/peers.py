"""Environments in which another project's packages come before vLLM's own."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def path_with(*names):
    folders = [str(Path(os.environ["PEERS"], name)) for name in names]
    return {"PYTHONPATH": os.pathsep.join([*folders, os.environ["PYTHONPATH"]])}


def with_hqq(job, *arguments):
    """Run a job of `hqq_jobs.py` with hqq and Transformers 4."""
    command = [sys.executable, HERE / "hqq_jobs.py", job, *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | path_with("hqq"), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
