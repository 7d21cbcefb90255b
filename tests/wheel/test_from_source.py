"""A patch to one of upstream's C++ extensions, compiled by upstream's own CMake."""

import difflib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import uv

from vllm_fork.sync import store

SOURCE, EXTENSION = "csrc/spinloop.cpp", "vllm/spinloop.abi3.so"
COMPLAINT = '"callback parameter must be callable!"'
MISUSE = """
import sys
sys.path.insert(0, sys.argv[1])  # Importing the package would need torch.
import spinloop
try:
    spinloop.spinloop(b"", None)
except TypeError as error:
    print(error)
"""


@pytest.fixture
def patched(fork, toolkit, tmp_path):
    def patched(replacement):
        pin, root = fork.pin("vllm"), tmp_path / "fork"
        source = store.ensure(pin).read(pin.commit, SOURCE).decode()
        sides = (t.splitlines(True) for t in (source, source.replace(COMPLAINT, replacement)))
        (tmp_path / "ours.diff").write_text("".join(difflib.unified_diff(*sides, SOURCE, SOURCE)))
        shutil.copytree(fork.patchset, root / "patchset")
        toolkit("add", tmp_path / "ours.diff", root=root)
        return root

    return patched


def checksums(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {m.filename: m.CRC for m in archive.infolist() if ".dist-info/" not in m.filename}


def installed_complaint(run, wheel, folder):
    install = (uv.find_uv_bin(), "pip", "install", "--no-cache", "--no-deps")
    run(*install, "--python", sys.executable, "--target", folder, wheel)
    return run(sys.executable, "-c", MISUSE, folder / "vllm")


def failure(root, *args):
    command = [sys.executable, "-m", "vllm_fork", "-C", root, "build", *args]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr


def test_a_plain_extension_is_rebuilt_alone(patched, toolkit, run, wheel, tmp_path):
    header = tmp_path / "words.h"
    header.write_text('"patched and compiled"\n')
    root = patched(f'\n#include "{header}"\n')
    assert "--from-source" in failure(root)

    built = Path(toolkit("build", "--from-source", root=root))

    assert installed_complaint(run, built, tmp_path / "site") == "patched and compiled"
    ours, spliced = checksums(built), checksums(wheel)
    different = {name for name in ours | spliced if ours.get(name) != spliced.get(name)}
    assert different == {EXTENSION, "vllm/_version.py"}

    # One version never names two binaries, even if no patch and no setting shows the difference.
    header.write_text('"other words"\n')
    other = Path(toolkit("build", "--from-source", root=root))
    assert checksums(other)[EXTENSION] != ours[EXTENSION]
    assert other.name != built.name


def test_a_compile_error_is_shown_and_the_log_is_kept(patched):
    root = patched("no_such_name")
    message = failure(root, "--from-source")
    assert "no_such_name" in message.partition("The build failed:")[2]
    log = Path(message.rpartition("Its whole log is ")[2].strip().removesuffix("."))
    assert "Building CXX object" in log.read_text()
    assert not (root / "dist").exists()


@pytest.mark.long
def test_the_whole_wheel_through_upstreams_setuptools(patched, run, wheel, tmp_path):
    """For a TPU, upstream's build has every step but compiles only the plain extensions."""
    root, env = patched('"built whole"'), os.environ | {"CCACHE_DIR": str(tmp_path / "ccache")}
    env["XDG_CACHE_HOME"] = str(tmp_path / "cache")  # Nothing compiled earlier may be reused.
    (tmp_path / "cache/vllm-fork").mkdir(parents=True)
    for shared in ("downloads", "store.git", "verified", "../uv"):
        kept = store.open_repository().git_dir.parent / shared
        if kept.exists():
            (tmp_path / "cache/vllm-fork" / shared).symlink_to(kept)
    options = ("--from-source", "--device", "tpu")

    built = Path(run(sys.executable, "-m", "vllm_fork", "-C", root, "build", *options, env=env))

    assert installed_complaint(run, built, tmp_path / "site") == "built whole"
    ours, spliced = checksums(built), checksums(wheel)
    needs_cuda = (".so", "/_version.py")
    fetched = ("vllm/third_party/", "vllm/vllm_flash_attn/")
    common = {
        n: c for n, c in spliced.items() if not (n.endswith(needs_cuda) or n.startswith(fetched))
    }
    assert {name: ours.get(name) for name in common} == common
    (manifest,) = (tmp_path / "site").glob("*/fork-manifest.json")
    assert json.loads(manifest.read_text())["official_wheel"] is None
    if shutil.which("ccache"):
        counters = dict(map(str.split, run("ccache", "--print-stats", env=env).splitlines()))
        assert int(counters["cache_miss"]) > 0
