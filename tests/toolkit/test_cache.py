"""`cache` and `cache prune`, on caches that the real commands have filled."""

import fcntl
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import miniature
import old_files
import vllm_fork
from sandbox import engine_with, snapshot, write
from vllm_fork.cache import kinds

pytestmark = pytest.mark.slow

DAY = 86_400
PINNED = {miniature.SOURCE_NAME, miniature.WHEEL_NAME, miniature.GEMLITE_NAME}
PINNED |= {"vllm 1.0.0", "gemlite 0.5"}


@pytest.fixture
def fork(fork):
    """The only fork that the cache knows."""
    shutil.rmtree(fork.cache / "forks")
    return fork


@pytest.fixture
def gpu(fork):
    fork.publish(miniature.WHEEL_NAME, miniature.official_wheel(requires=""))
    fork.pretend_to_have_a_gpu()
    return fork


def age(fork, days):
    then = time.time() - days * DAY
    for path in list(fork.cache.rglob("*")):
        os.utime(path, (then, then), follow_symlinks=False)


def prune(fork, *args, **options):
    """Run outside the fork, which must count all the same."""
    return fork.report("cache", "prune", *args, cwd=fork.folder, **options)


def titles(entries):
    return {entry["description"] for entry in entries} - {""}


def left(fork):
    return titles(fork.report("cache", cwd=fork.folder)["entries"])


def environments(fork):
    return sorted(path.name for path in fork.cache.glob("environments/*/*/"))


@contextmanager
def running(command):
    with command:
        try:
            assert command.stdout.readline() == "ready\n"
            yield
        finally:
            command.terminate()


def test_an_absent_cache_is_left_absent(cold):
    assert cold.run("cache").stdout == f"{cold.cache} is empty.\n"
    assert cold.run("cache", "prune").stdout == "Nothing is idle and unused for 30 days.\n"
    assert '"removed": []' in cold.run("cache", "--json", "prune").stdout
    assert not cold.cache.exists()
    assert "--older-than" in cold.run("cache", "prune", "--older-than=-1", status=2).stderr


def test_the_listing_has_sizes_ages_and_users_and_changes_nothing(fork):
    write(fork.cache, {"source-builds/a/big": os.urandom(10**6), "source-builds/b/log": ""})
    os.link(fork.cache / "source-builds/a/big", fork.cache / "source-builds/b/big")
    write(fork.cache, {"mine/notes": "?"})
    files = snapshot(fork.cache)
    age(fork, 40)
    found, text = fork.report("cache"), fork.run("cache").stdout
    assert fork.run("cache", "prune", "--dry-run").stdout.count("Would remove") == 1
    assert (fork.report("cache"), snapshot(fork.cache)) == (found, files)

    assert titles(found["entries"]) == PINNED
    assert all(e["used_by"] == f"pinned by {fork.root}" for e in found["entries"] if titles([e]))
    for name in ("source-builds", "store.git"):
        by_du = subprocess.check_output(["du", "-sB1", fork.cache / name]).split()[0]
        assert found["folders"][name] == pytest.approx(int(by_du), abs=4096)
    assert found["bytes"] == sum(found["folders"].values())
    assert f"  vllm 1.0.0 (used 40 days ago; in use: pinned by {fork.root})\n" in text
    assert "    1.0 MB  source-builds/b (used 40 days ago)\n" in text
    assert "mine: Unknown, and never pruned\n" in text


def test_an_old_release_goes_and_the_pinned_one_still_builds_offline(fork):
    fork.add_patch("ours", engine_with(line_2="ours"))
    fork.release("1.1.0", engine_with(line_30="theirs"))
    fork.run("rebase")
    wheel = fork.build().read_bytes()
    write(fork.cache, {"mine/notes": "kept", "testbed/link": fork.patchset})
    age(fork, 29)
    assert prune(fork)["removed"] == []
    age(fork, 31)
    planned, done = prune(fork, "--dry-run"), prune(fork)
    assert sorted(planned["removed"], key=str) == sorted(done["removed"], key=str)
    assert titles(done["removed"]) == {miniature.SOURCE_NAME, miniature.WHEEL_NAME, "vllm 1.0.0"}
    assert done["freed_bytes"] > len(miniature.RELEASES[miniature.WHEEL_NAME])
    assert (fork.cache / "mine/notes").exists()

    store = fork.cache / "store.git"
    assert fork.git("cat-file", "-t", miniature.COMMIT, cwd=store, check=False) == ""
    fork.git("fsck", cwd=store)
    files, fork.index.files = fork.index.files, {}
    assert fork.build("--out", "again").read_bytes() == wheel
    fork.index.files = files
    fork.run("rebase", "--to", "1.0.0")
    fork.build()


def test_a_use_renews_an_entry_and_a_deleted_fork_keeps_nothing(fork):
    age(fork, 100)
    fork.build()
    shutil.rmtree(fork.root)
    removed = prune(fork)["removed"]
    assert titles(removed) == {miniature.SOURCE_NAME, miniature.GEMLITE_NAME}
    assert [entry for entry in removed if entry["name"].startswith("compiled/")] == []
    age(fork, 31)
    prune(fork)
    assert left(fork) == set()
    assert snapshot(fork.cache / "forks") == {}
    assert len(list(fork.cache.glob("locks/*"))) <= 2


def test_a_fork_toml_that_cannot_be_parsed_still_keeps_its_pins(fork):
    fork.run("sync")
    text = (fork.patchset / "fork.toml").read_text()
    write(fork.patchset, {"fork.toml": f"<<<<<<< ours\n{text.upper()}".encode("utf-16")})
    prune(fork, "--older-than=0")
    assert left(fork) == PINNED


def test_a_work_tree_keeps_the_release_that_it_was_opened_on(fork):
    fork.run("edit")
    write(fork.patchset, {"fork.toml": None})
    kept = prune(fork, "--older-than=0")["kept"]
    assert [entry["used_by"] for entry in kept] == [f"the work tree {fork.work}"]
    assert left(fork) == {"vllm 1.0.0"}


def test_a_parked_patch_comes_back_offline_after_a_prune(fork):
    fork.add_patch("ours", {"vllm/ours.py": "ours = 1\n"})
    fork.run("park", "ours")
    fork.release("1.1.0", {"vllm/theirs.py": ""})
    fork.run("rebase")
    fork.run("cache", "prune", "--older-than", "0")
    fork.index.files.clear()
    assert fork.outcomes("unpark", "ours") == {"ours": "clean"}


def test_a_stopped_rebase_ends_offline_and_its_resolution_outlives_the_cache(fork):
    fork.add_patch("ours", engine_with(line_9="ours"))
    fork.release("1.1.0", engine_with(line_9="theirs"))
    before = snapshot(fork.patchset)
    fork.run("rebase", status=1)
    kept = prune(fork, "--older-than=0")["kept"]
    assert f"a stopped rebase in {fork.root}" in {entry["used_by"] for entry in kept}
    files, fork.index.files = fork.index.files, {}
    write(fork.work, engine_with(line_9="both"))
    fork.git("add", "--all")
    fork.run("rebase", "--continue")

    fork.index.files = files
    shutil.rmtree(fork.root / "work")
    write(fork.patchset, before)
    prune(fork, "--older-than=0")
    assert "vllm 1.1.0" not in left(fork)
    fork.run("rebase")
    assert b"'both'" in fork.patched("vllm/engine.py")


def test_a_rebase_that_d80f3b6_stopped_counts_from_inside_its_fork(old):
    old.run("rebase", "--check", "--to=1.3.0", status=1)
    old_files.unpack("stopped-rebase", old)
    shutil.rmtree(old.cache / "forks")
    old.run("cache", "prune", "--older-than=0")
    assert {title for title in left(old) if title.startswith("vllm ")} == {
        "vllm 1.3.0",
        *pinned(old),
    }


def pinned(fork):
    return [f"vllm {fork.report('status')['pins']['vllm']['version']}"]


def test_a_stopped_rebase_keeps_the_history_between_its_commits(fork):
    source = fork.source()
    fork.run("rebase", "--git", source, "--to", "main")
    fork.add_patch("ours", engine_with(line_9="ours"))
    fork.git("reset", "--hard", "@~", cwd=source)
    fork.commit("Theirs", engine_with(line_9="theirs"), cwd=source)
    fork.run("rebase", "--to", "main", status=1)
    prune(fork, "--older-than=0")
    assert len(os.listdir(fork.cache / "history")) == 1
    fork.run("rebase", "--abort")
    prune(fork, "--older-than=0")
    assert os.listdir(fork.cache / "history") == []


def test_a_git_pin_is_kept(fork):
    source = fork.source()
    for tag in ("first", "second"):
        fork.commit(tag, engine_with(line_1=tag), cwd=source)
        fork.git("tag", "-am", tag, tag, cwd=source)
        fork.run("rebase", "--git", source, "--to", tag)
    first, second = (f"commit {fork.git('rev-parse', c, cwd=source)[:12]}" for c in ("@~", "@"))
    shutil.rmtree(source)
    assert left(fork) >= {first, second}
    age(fork, 31)
    prune(fork)
    assert left(fork) & {first, second} == {second}
    fork.git("fsck", cwd=fork.cache / "store.git")
    assert b"'second'" in fork.patched("vllm/engine.py")


def test_an_environment_and_the_testbed_stay_while_a_command_runs(gpu):
    with running(gpu.start("run", "--", "sh", "-c", "echo ready; exec sleep 600")):
        gpu.add_patch("two", engine_with(line_2="two"))
        gpu.run("run", "true")
        assert environments(gpu) == ["0", "1"]
        write(gpu.cache, {"testbed/plugin-0/module.py": ""})
        age(gpu, 31)
        done = prune(gpu)
        assert environments(gpu) == ["0"]
        assert os.listdir(gpu.cache / "testbed") == ["plugin-0"]
        assert [e["used_by"] for e in done["kept"] if e["name"].endswith("/0")] == [
            "a running command"
        ]
    prune(gpu)
    assert os.listdir(gpu.cache / "environments") == os.listdir(gpu.cache / "testbed") == []
    assert gpu.run("run", "vllm").stdout == "stock\n"


def test_an_environment_stays_while_its_own_python_runs(gpu):
    python = gpu.run("run", "--", "sh", "-c", "command -v python").stdout.strip()
    script = "import time; print('ready', flush=True); time.sleep(600)"
    with running(subprocess.Popen([python, "-c", script], stdout=subprocess.PIPE, text=True)):
        prune(gpu, "--older-than=0")
        assert environments(gpu) == ["0"]
    age(gpu, 31)
    os.utime(Path(python).parents[1] / "pyvenv.cfg", (time.time(), 0))
    prune(gpu)
    assert environments(gpu) == ["0"]


def test_a_command_that_is_downloading_keeps_that_and_the_store(fork):
    fork.release("1.1.0", {})
    fork.index.faults["vllm-1.1.0.tar.gz"] = ["stall"]
    with fork.start("rebase") as rebase:
        try:
            assert fork.index.stalled.wait(60)
            removed = prune(fork, "--older-than=0")["removed"]
        finally:
            fork.index.resume.set()
        assert rebase.wait(120) == 0, rebase.stderr.read()
    assert [e["name"] for e in removed if e["name"].startswith(("downloads", "store"))] == []


def test_what_a_killed_command_left_goes_at_once_unless_it_is_locked(fork, monkeypatch):
    from vllm_fork import storage

    write(fork.cache, {f"testbed/.kernels-{n}.0000.partial/work/0.o": "half" for n in "ab"})
    monkeypatch.setenv("XDG_CACHE_HOME", fork.env["XDG_CACHE_HOME"])
    with storage.lock_file(fork.cache / "testbed/kernels-a").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        prune(fork)
    assert os.listdir(fork.cache / "testbed") == [".kernels-a.0000.partial"]


def test_a_damaged_store_does_not_stop_the_rest(fork):
    (fork.cache / "store.git/HEAD").unlink()
    done = fork.run("cache", "prune", "--older-than=0", cwd=fork.folder)
    assert "store.git is left as it is, since git cannot read it" in done.stderr
    assert os.listdir(fork.cache / "downloads") == []


def test_every_folder_that_the_toolkit_makes_is_known_and_documented():
    package = Path(vllm_fork.__file__).parent
    code = "".join(file.read_text() for file in package.rglob("*.py"))
    known = {*kinds.KINDS, *kinds.BOOKKEEPING}
    assert set(re.findall(r'\bcache\("([^"]+)"', code)) <= known
    page = (package.parents[1] / "docs/reference/environment.md").read_text()
    assert [name for name in known if f"`{name}/`" not in page] == []
