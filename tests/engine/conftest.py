"""These tests run inside `vllm-fork run`, against the installed wheel."""

import os

import pytest

if os.environ.get("VLLM_NO_USAGE_STATS") != "1":
    pytest.exit("Run these with `make test-engine`.", returncode=2)


@pytest.fixture(scope="session")
def testbed():
    if "CPU_TESTBED_KERNELS" not in os.environ:
        pytest.skip("needs the CPU testbed")


def pytest_configure(config):
    config.pluginmanager.import_plugin("shared_engines")
