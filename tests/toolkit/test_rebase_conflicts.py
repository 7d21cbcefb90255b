"""Rebases that stop for a person."""

import shutil

import pytest

import miniature
from sandbox import engine_with, snapshot, write

pytestmark = pytest.mark.slow

RESOLVED = engine_with(line_2="first", line_30="both")


@pytest.fixture
def clashing(fork):
    fork.add_patch("first", engine_with(line_2="first"))
    fork.add_patch(
        "clash", engine_with(line_2="first", line_30="ours") | {"vllm/new.py": "a = 1\n"}
    )
    fork.add_patch("last", {"vllm/last.py": "last = 1\n"})
    fork.release("1.1.0", engine_with(line_30="theirs"))
    fork.before = snapshot(fork.patchset)
    return fork


@pytest.fixture
def stopped(clashing):
    outcomes = clashing.outcomes("rebase", status=1)
    assert outcomes == {"first": "clean", "clash": "conflict", "last": "waiting"}
    return clashing


def resolve(fork, files=RESOLVED):
    write(fork.work, files)
    fork.git("add", *files)


def test_a_conflict_opens_as_git_would_open_it(stopped):
    assert stopped.git("status", "--porcelain") == "UU vllm/engine.py\nA  vllm/new.py\n"
    assert stopped.git("log", "--format=%s", "pin..") == "Do first\n"
    markers = (
        "<<<<<<< upstream\nline_30 = 'theirs'\n||||||| base\nline_30 = 30\n"
        "=======\nline_30 = 'ours'\n>>>>>>> the patch\n"
    )
    assert markers in (stopped.work / "vllm/engine.py").read_text()
    assert stopped.git("show", ":1:vllm/engine.py") == engine_with(line_2="first")["vllm/engine.py"]
    notes = stopped.work.with_name("vllm.conflict.txt").read_text()
    assert [line.strip() for line in notes.splitlines() if "line_30 =" in line] == [
        "-line_30 = 30",
        "+line_30 = 'theirs'",
    ]
    assert snapshot(stopped.patchset) == stopped.before
    assert stopped.report("status")["rebase"]["patch"] == "clash.patch"
    for command in (["edit"], ["export"], ["rebase"], ["drop", "last"]):
        assert "A rebase is under way" in stopped.fails(*command)
    assert "a rebase is under way" in stopped.run("build").stderr


def test_continue_wants_the_resolution_staged_and_free_of_markers(stopped):
    assert "still in conflict" in stopped.fails("rebase", "--continue", status=1)
    stopped.git("add", "vllm/engine.py")
    assert "still have conflict markers" in stopped.fails("rebase", "--continue", status=1)
    write(stopped.work, RESOLVED)
    assert "not staged" in stopped.fails("rebase", "--continue", status=1)
    stopped.git("add", "vllm/engine.py")

    outcomes = stopped.outcomes("rebase", "--continue")

    assert outcomes == {"first": "clean", "clash": "manual", "last": "clean"}
    assert stopped.git("log", "--format=%s", "pin..") == "Do last\nDo clash\nDo first\n"
    shutil.rmtree(stopped.work.parent)
    assert stopped.patched("vllm/engine.py").decode() == RESOLVED["vllm/engine.py"]
    assert stopped.patched("vllm/new.py") == b"a = 1\n"
    assert stopped.report("status")["rebase"] is None


def test_a_resolution_is_verified_too(stopped):
    resolve(stopped, {"vllm/engine.py": RESOLVED["vllm/engine.py"].replace("'both'", "both")})
    result = stopped.run("rebase", "--continue", status=1)
    assert "`both` is undefined" in result.stdout
    assert "line_30 = both" in (stopped.work / "vllm/engine.py").read_text()
    stopped.run("rebase", "--continue", "--no-verify")
    assert b"line_30 = both" in stopped.patched("vllm/engine.py")


def test_a_resolution_is_remembered_for_another_release(stopped):
    resolve(stopped)
    stopped.git("commit", "--no-edit")
    stopped.git("clean", "-xdf", "work", cwd=stopped.root)
    stopped.run("rebase", "--continue")
    write(stopped.patchset, stopped.before)
    shutil.rmtree(stopped.cache)
    stopped.release("1.2.0", engine_with(line_10="later", line_30="theirs"))

    assert stopped.outcomes("rebase", "--check", "--no-auto", status=1)["clash"] == "conflict"
    assert stopped.outcomes("rebase")["clash"] == "remembered"

    expected = engine_with(line_2="first", line_10="later", line_30="both")
    assert stopped.patched("vllm/engine.py").decode() == expected["vllm/engine.py"]
    write(stopped.patchset, stopped.before)
    stopped.release("1.3.0", engine_with(line_30="theirs, but changed again"))
    assert stopped.outcomes("rebase", "--check", status=1)["clash"] == "conflict"


def test_skip_drops_the_patch(stopped):
    assert stopped.outcomes("rebase", "--skip")["clash"] == "skipped"
    assert snapshot(stopped.patchset / "vllm").keys() == {"series", "first.patch", "last.patch"}
    assert not (stopped.work / "vllm/new.py").exists()
    assert stopped.git("status", "--porcelain") == ""


def test_abort_restores_the_old_state(stopped):
    stopped.run("rebase", "--abort")
    assert snapshot(stopped.patchset) == stopped.before
    assert stopped.git("rev-parse", "pin").strip() == miniature.COMMIT
    assert stopped.git("status", "--porcelain") == ""
    assert {path.name for path in stopped.work.parent.iterdir()} == {".gitignore", "vllm"}
    stopped.run("export", "--check")


def test_a_deleted_workspace_is_opened_again(stopped):
    shutil.rmtree(stopped.work.parent)
    assert stopped.outcomes("rebase", "--continue", status=1)["clash"] == "conflict"
    assert "UU vllm/engine.py" in stopped.git("status", "--porcelain")


def test_patches_that_changed_meanwhile_are_not_overwritten(stopped):
    resolve(stopped)
    stopped.add_patch("pulled", {"vllm/pulled.py": "a = 1\n"})
    assert "has changed since the rebase started" in stopped.fails("rebase", "--continue")
    stopped.run("rebase", "--abort")
    assert stopped.patched("vllm/pulled.py") == b"a = 1\n"


def test_one_conflict_after_another_in_files_of_any_kind(fork):
    fork.add_patch("binary", {"vllm/logo.bin": b"\0ours"})
    fork.add_patch("deleted", {"vllm/launch.sh": "#!/bin/sh\nours\n"})
    fork.add_patch("added", {"vllm/new.py": "ours = 1\n"})
    theirs = {"vllm/logo.bin": "\0theirs", "vllm/launch.sh": None, "vllm/new.py": "theirs = 1\n"}
    fork.release("1.1.0", theirs)
    fork.run("rebase", status=1)
    assert fork.git("status", "--porcelain") == "UU vllm/logo.bin\n"
    fork.git("checkout", "--theirs", "vllm/logo.bin")
    fork.git("add", "vllm/logo.bin")
    fork.run("rebase", "--continue", status=1)
    assert fork.git("status", "--porcelain") == "DU vllm/launch.sh\n"
    fork.git("rm", "vllm/launch.sh")
    fork.run("rebase", "--continue", status=1)
    assert fork.git("status", "--porcelain") == "AA vllm/new.py\n"
    resolve(fork, {"vllm/new.py": "theirs = ours = 1\n"})
    outcomes = fork.outcomes("rebase", "--continue")
    assert outcomes == {"binary": "manual", "deleted": "skipped", "added": "manual"}
    assert fork.patched("vllm/logo.bin") == b"\0ours"


def test_a_git_source_names_the_commits_behind_a_conflict(fork):
    remote = fork.source()
    fork.pin_to_git(remote, fork.git("rev-parse", "HEAD", cwd=remote).strip())
    fork.git("switch", "-c", "ours", cwd=remote)
    fork.add_patch("clash", engine_with(line_30="ours"))
    fork.git("switch", "main", cwd=remote)
    fork.commit("Elsewhere in the file", engine_with(line_2=0), cwd=remote)
    fork.commit("The culprit", engine_with(line_2=0, line_30="theirs"), cwd=remote)
    fork.commit("Another file", {"README.md": "New\n"}, cwd=remote)
    (conflict,) = fork.report("rebase", "--to", "main", status=1)["patches"][0]["conflicts"]
    culprit = fork.git("rev-parse", "HEAD~1", cwd=remote).strip()
    assert conflict["upstream_commits"] == [{"id": culprit, "subject": "The culprit"}]
    assert "The culprit" in fork.work.with_name("vllm.conflict.txt").read_text()
