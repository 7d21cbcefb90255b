"""These tests use the real patchset, the real official wheel and the package index."""

import subprocess
import sys
from pathlib import Path

import pytest

from vllm_fork.build import official as official_wheel
from vllm_fork.patchset.fork import Fork

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def run():
    def run(*command, status=0, **options):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture(scope="session")
def fork():
    return Fork.find(ROOT)


@pytest.fixture(scope="session")
def toolkit(run, fork):
    return lambda *args, root=fork.root: run(sys.executable, "-m", "vllm_fork", "-C", root, *args)


@pytest.fixture(scope="session")
def wheel(toolkit, tmp_path_factory):
    return Path(toolkit("build", "--out", tmp_path_factory.mktemp("dist")))


@pytest.fixture(scope="session")
def official(fork):
    return official_wheel.resolve_artifact(fork.pin("vllm"), "x86_64").ensure_downloaded()
