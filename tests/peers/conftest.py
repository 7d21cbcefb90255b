"""The wheel beside other projects' real packages. `make test-peers` installs each in a folder."""

import os

import pytest

if os.environ.get("VLLM_NO_USAGE_STATS") != "1" or "PEERS" not in os.environ:
    pytest.exit("Run these with `make test-peers`.", returncode=2)


def pytest_configure(config):
    config.pluginmanager.import_plugin("shared_engines")
