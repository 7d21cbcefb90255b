import os
import tomllib

import pytest

from sandbox import engine_with, members, snapshot, write

pytestmark = pytest.mark.slow


def test_a_copy_of_this_fork_builds_the_same_wheel(fork):
    fork.add_patch("ours", engine_with(line_2="ours"))
    write(fork.root, {".github/workflows/ci.yml": "name: ci\n"})
    new = fork.folder / "new"
    fork.run("init", new)
    assert snapshot(new / "patchset") == snapshot(fork.patchset)
    assert (new / ".github/workflows/ci.yml").read_text() == "name: ci\n"
    assert os.access(new / "tools/rebase.py", os.X_OK)
    fork.run("-C", new, "sync", "--check")
    assert fork.build(cwd=new).read_bytes() == fork.build().read_bytes()
    assert "is not empty" in fork.fails("init", new)


def test_the_new_fork_is_not_told_to_run_what_stays_behind(gated):
    gated.settings(own=["tests/engine"], own_retries=0, type_check="make types")
    gated.run("init", gated.folder / "new")
    settings = tomllib.loads((gated.folder / "new/patchset/gate.toml").read_text())
    assert settings.keys() == {"format", "minimum", "retries", "standing", "own_retries"}


def test_the_patches_are_carried_to_the_release_that_is_named(fork):
    fork.add_patch("ours", engine_with(line_2="ours"))
    fork.release("1.1.0", engine_with(line_3="theirs"))
    new = fork.folder / "new"
    fork.run("init", new, "--version", "1.1.0", "--label", "mine")
    wheel = fork.build(cwd=new)
    assert wheel.name.startswith("vllm-1.1.0+mine.1.g")
    expected = engine_with(line_2="ours", line_3="theirs")["vllm/engine.py"]
    assert members(wheel)["vllm/engine.py"].decode() == expected


def test_an_empty_fork_builds_with_nothing_of_ours(fork):
    new = fork.folder / "new"
    new.mkdir()
    fork.run("init", ".", "--empty", "--version", "1.0.0", cwd=new)
    assert snapshot(new / "patchset").keys() == {"fork.toml", "gate.toml", "vllm/series"}
    assert not [name for name in members(fork.build(cwd=new)) if "gemlite" in name]


def test_any_git_upstream_even_a_shallow_one(fork):
    origin, remote, new = (fork.folder / name for name in ("origin", "shallow", "new"))
    fork.git("init", "-q", "-b", "main", origin, cwd=fork.folder)
    for tag, names in ("v1", "1"), ("v2", "1, 2"):
        fork.commit(tag, {"tool.py": f"NAMES = [{names}]\n"}, cwd=origin)
        fork.git("tag", tag, cwd=origin)
    fork.git("clone", "-q", "--depth=1", f"file://{origin}", remote, cwd=fork.folder)
    fork.git("fetch", "-q", "--depth=1", "origin", "tag", "v1", cwd=remote)
    diff = "--- a/tool.py\n+++ b/tool.py\n@@ -1 +1 @@\n-NAMES = [1]\n+NAMES = [1, 3]\n"
    write(fork.folder, {"ours.diff": diff})
    fork.run("init", new, "--empty", "--git", remote, "--rev", "v1")
    for command in (["add", fork.folder / "ours.diff"], ["rebase"], ["edit"]):
        fork.run(*command, cwd=new)
    assert (new / "work/vllm/tool.py").read_text() == "NAMES = [1, 2, 3]\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--version", "9.9"), "no source archive of vllm 9.9"),
        (("--version", "main"), "is not a version"),
        (("--git", "absent", "--rev", "main"), "Cannot reach absent"),
        (("--label", "My-CPU"), "label"),
    ],
)
def test_a_refusal_leaves_no_folder(fork, options, cause):
    assert cause in fork.fails("init", "new", *options, cwd=fork.root)
    assert not (fork.root / "new").exists()
