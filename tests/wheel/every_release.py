"""Every release from 0.19 on builds with no patch. `make test-long` runs this file by name."""

import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

from vllm_fork.sync import releases

RELEASES = [str(each) for each in releases.fetch_versions("vllm") if each >= Version("0.19")]
STAMPED_TWICE = {"0.26.0"}
REBUILT = {"0.20.1", "0.21.0", "0.23.0"}


def test_the_index_lists_the_releases():
    assert {"0.19.0", *STAMPED_TWICE, *REBUILT} <= set(RELEASES)


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_builds(release, run):
    with tempfile.TemporaryDirectory() as scratch:  # Each release takes a gigabyte.
        env = os.environ | {"XDG_CACHE_HOME": f"{scratch}/cache"}
        toolkit, root = (sys.executable, "-m", "vllm_fork"), Path(scratch, "fork")
        run(*toolkit, "init", "--empty", "--version", release, root, env=env)
        wheel = Path(run(*toolkit, "-C", root, "build", env=env))
        version = wheel.name.split("-")[1]
        with zipfile.ZipFile(wheel) as archive:
            manifest = json.loads(archive.read(f"vllm-{version}.dist-info/fork-manifest.json"))
            assert f"'{version}'".encode() in archive.read("vllm/_version.py")
    assert version.startswith(f"{release}+fork.1.g")
    if release in STAMPED_TWICE:
        assert manifest["stamps"]["wheel"][:7] != manifest["stamps"]["source"][:7]
