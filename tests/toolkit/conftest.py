import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("sandbox")
# Here only: the engine's tests must find the overlay in the installed wheel.
sys.path.append(str(Path(__file__).parents[2] / "patchset" / "overlay"))

import scenarios  # noqa: E402
from fork_server import ForkServer  # noqa: E402
from gated_fork import GatedFork  # noqa: E402
from old_files import RELEASES, STORED  # noqa: E402
from package_index import PackageIndex  # noqa: E402
from sandbox import Sandbox  # noqa: E402

# A shell's background job ignores SIGINT, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="Run the sweeps in full.")


@pytest.fixture(scope="session")
def effort(request):
    return 20 if request.config.getoption("--long") else 1


@pytest.fixture(scope="session")
def bytecode(tmp_path_factory):
    """Lets the command cache its bytecode, whatever PYTHONDONTWRITEBYTECODE says."""
    return tmp_path_factory.mktemp("bytecode")


@pytest.fixture(scope="session")
def server(bytecode):
    started = ForkServer(bytecode)
    yield started
    started.stop()


@pytest.fixture(scope="session")
def warm_cache(tmp_path_factory, bytecode, server):
    first = Sandbox(tmp_path_factory.mktemp("first"), PackageIndex(), bytecode, server)
    first.build()
    first.index.stop()
    return first.cache


@pytest.fixture
def cold(tmp_path, bytecode, server):
    """A fork on a machine that has downloaded nothing."""
    sandbox = Sandbox(tmp_path, PackageIndex(), bytecode, server)
    yield sandbox
    sandbox.index.stop()


@pytest.fixture
def fork(cold, warm_cache):
    shutil.copytree(warm_cache, cold.cache)
    return cold


@pytest.fixture
def gated(fork):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as notes:
        yield GatedFork(fork, Path(notes))


@pytest.fixture
def old(gated):
    """A committed fork with the stored patchset, which pins the first of the stored releases."""
    for version, files in RELEASES.items():
        gated.upstream(version, files)
    shutil.rmtree(gated.patchset)
    shutil.copytree(STORED / "patchset", gated.patchset)
    gated.save()
    return gated


@pytest.fixture(scope="session")
def bench():
    with scenarios.bench() as opened:
        yield opened
