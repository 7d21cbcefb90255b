import time

import pytest

from miniature import COMMIT, RELEASES, SOURCE_NAME, WHEEL_NAME, sha256
from sandbox import snapshot

pytestmark = pytest.mark.slow

SOURCE_SHA256 = sha256(RELEASES[SOURCE_NAME])


def downloads(fork):
    return snapshot(fork.cache / "downloads")


@pytest.mark.parametrize("index_lists_checksums", [True, False])
def test_wrong_checksum_names_both_and_keeps_nothing(cold, index_lists_checksums):
    cold.index.lists_checksums = index_lists_checksums
    cold.configure(SOURCE_SHA256, "a" * 64)
    message = cold.fails("build")
    assert all(part in message for part in ("checksum", SOURCE_NAME, "a" * 64, SOURCE_SHA256))
    assert downloads(cold) == {}
    assert not (cold.root / "dist").exists()


def test_a_warm_cache_does_not_excuse_a_wrong_checksum(fork):
    fork.configure(SOURCE_SHA256, "a" * 64)
    assert "Wrong checksum" in fork.fails("build")


def test_cut_off_download_is_named_and_not_kept(cold):
    cold.index.faults[SOURCE_NAME] = ["cut"] * 3
    assert f"Cannot download {SOURCE_NAME}: the download was cut off." in cold.fails("sync")
    assert downloads(cold) == {}
    assert not (cold.root / "upstream").exists()


def test_passing_faults_are_retried(cold):
    cold.index.faults = {SOURCE_NAME: ["cut"], "gemlite-0.5.tar.gz": [503], WHEEL_NAME: ["garble"]}
    assert cold.build().exists()
    assert not any(cold.index.faults.values())


def test_a_server_that_asks_for_a_short_wait_gets_it(cold):
    cold.index.faults[SOURCE_NAME] = [(403, "2")]
    start = time.monotonic()
    assert "asks us to wait 2 seconds" in cold.run("sync").stderr
    assert time.monotonic() - start > 2


@pytest.mark.parametrize(
    ("faults", "advice"),
    [
        ([(429, "3600")], "rate limit. Try again in 3600 seconds."),
        ([(503, "Fri, 01 Jan 2100 00:00:00 GMT")], "seconds, as the server asks."),
        ([429, (429, "soon"), 429], "rate limit. Try again later."),
    ],
)
def test_a_longer_wait_is_named(cold, faults, advice):
    cold.index.faults[SOURCE_NAME] = list(faults)
    assert advice in cold.fails("sync")


def test_no_network_is_named_without_the_password(cold):
    cold.index.stop()
    message = cold.fails("build", env={"PIP_INDEX_URL": cold.index.url.replace("//", "//me:pw@")})
    assert "Cannot reach the package index at <main index>" in message
    assert "Connection refused" in message


def test_unknown_version(cold):
    cold.configure('version = "1.0.0"', 'version = "9.9"')
    assert "does not have the source archive of vllm 9.9" in cold.fails("sync")


def test_a_warm_cache_works_offline(fork):
    fork.index.stop()
    fork.run("sync")
    fork.run("edit", "gemlite")
    assert fork.build().exists()


def test_a_damaged_cached_wheel_is_replaced(fork):
    good = fork.build().read_bytes()
    (cached,) = fork.cache.glob(f"downloads/*/{WHEEL_NAME}")
    cached.write_bytes(RELEASES[WHEEL_NAME].replace(b"compiled", b"corrupt!"))
    assert fork.build().read_bytes() == good


def test_a_commit_that_the_archive_does_not_yield(fork):
    fork.configure(COMMIT, "b" * 40)
    assert f"yields commit {COMMIT}, but fork.toml pins {'b' * 40}" in fork.fails("build")
