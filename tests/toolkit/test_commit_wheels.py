"""A pin at a commit that has no release."""

import json
import shutil
from urllib.parse import quote

import pytest

import miniature
from sandbox import engine_with, members, snapshot, write

pytestmark = pytest.mark.slow


@pytest.fixture
def between(fork):
    """The pin, and a way to publish a wheel in its folder on upstream's site."""
    site = fork.index.url.removesuffix("simple/")
    sources = {
        "setup.py": miniature.SETUP + f'url = f"{site}{{commit}}/{{variant_dir}}vllm/"\n',
        "vllm/envs.py": 'VLLM_MAIN_CUDA_VERSION: str = "13.2"\n',
    }
    fork.commit("Between releases", sources, cwd=fork.source())
    commit = fork.git("rev-parse", "HEAD", cwd=fork.source()).strip()
    fork.run("rebase", "--git", fork.source(), "--to", commit)
    fork.add_patch("ours", engine_with(line_2="ours"))

    def publish(named=commit[:9], stamped=commit[:9], folder="..", binary="compiled for x86_64"):
        version = f"1.0.1.dev7+g{named}"
        name = quote(f"vllm-{version}-cp38-abi3-manylinux_2_28_x86_64.whl")
        changes = {"vllm/envs.py": sources["vllm/envs.py"], "vllm/_C.abi3.so": binary}
        paths = [name.replace("x86_64", "aarch64"), name]
        listing = [{"package_name": "vllm", "path": f"{folder}/{path}"} for path in paths]
        fork.index.pages = {
            f"/{commit}/cu132/vllm/metadata.json": json.dumps(listing).encode(),
            f"/{commit}/cu132/{name}": miniature.official_wheel(changes, stamped, version=version),
        }

    fork.publish_commit = publish
    return fork


def test_the_wheel_of_exactly_that_commit_is_spliced(between):
    between.publish_commit()
    wheel = between.build()
    assert wheel.name.startswith("vllm-1.0.1.dev7+gemlite.1.g")
    assert members(wheel)["vllm/engine.py"].decode() == engine_with(line_2="ours")["vllm/engine.py"]
    assert members(wheel)["vllm/_C.abi3.so"] == b"compiled for x86_64"
    between.index.stop()
    between.run("cache", "prune", "--older-than=0")
    assert between.build() == wheel


def test_other_binaries_are_refused_once_recorded_and_give_another_version_until_then(between):
    unrecorded = snapshot(between.patchset)
    between.publish_commit()
    variant = between.build("--only", "none", "--no-verify").name
    wheel = between.build()
    assert not [name for name, raw in members(wheel).items() if bytes(between.folder) in raw]

    shutil.rmtree(between.cache)
    between.publish_commit(binary="swapped")
    assert "Wrong checksum" in between.fails("build")
    write(between.patchset, unrecorded)
    assert between.build("--only", "none", "--no-verify").name != variant
    assert between.build().name != wheel.name


def test_never_another_commits(between):
    assert "No official wheel was found" in between.fails("build")
    for options, cause in (
        ({"named": "abcdef012"}, "lists no x86_64 wheel of commit"),
        ({"folder": "../../../nightly"}, "lists no x86_64 wheel of commit"),
        ({"stamped": "abcdef012"}, "it was built from commit abcdef012"),
    ):
        between.publish_commit(**options)
        assert cause in between.fails("build")
    assert not (between.root / "dist").exists()
