"""A fork in a sub-folder of a larger repository."""

import io
import shutil
import zipfile
from pathlib import Path

import pytest

from larger_repository import LargerRepository
from miniature import COMMIT, RELEASES, WHEEL_NAME
from old_files import STORED, unpack
from sandbox import ADD_SCRIPT, engine_with, members, snapshot, write

pytestmark = pytest.mark.slow

DIFF = "--- /dev/null\n+++ b/vllm/extra.py\n@@ -0,0 +1 @@\n+extra = 1\n"


def test_every_command_leaves_the_rest_of_the_repository_alone(gated):
    gated.start_on()
    gated.add_patch("ours", engine_with(line_9="ours"))
    gated.upstream("1.2.0", engine_with(line_9="theirs"))
    company = LargerRepository(gated)
    company.take("third party/vllm-1.x")
    assert "is not committed" in gated.fails("release", status=1)
    company.save()
    company.git("tag", "release-5")  # The company's own.
    company.start_other_work()
    before = company.state()

    gated.run("sync")
    assert "no gitlink" in gated.run("sync", "--check").stderr
    gated.run("edit")
    gated.commit("Second", engine_with(line_9="ours", line_30="ours"))
    gated.run("export")
    write(gated.folder, {"extra.diff": DIFF})
    gated.run("add", gated.folder / "extra.diff")
    gated.run("drop", "second")
    gated.run("rebase", status=1)
    company.git("clean", "-qxdf", "--exclude=/notes", "--exclude=patchset")
    write(gated.work, both := engine_with(line_9="both"))
    gated.git("add", *both)
    gated.run("rebase", "--continue")
    upstream = gated.report("status")["upstream"]
    assert (upstream["gitlink"], upstream["problems"]) == (None, [])
    assert "line_9 = 'theirs'" in (gated.root / "upstream/vllm/engine.py").read_text()
    gated.gate()
    assert "patchset/vllm/extra.patch" in gated.fails("release", status=1)
    assert company.state() == before

    company.git("add", "--all", gated.root)
    company.git("commit", "-qm", "Rebase", gated.root)
    tag = "third-party-vllm-1-x-release-1"
    assert f"Tag that commit {tag}" in gated.fails("release", "--tag", "release-1")
    folder = Path(gated.run("release", "--tag", tag).stdout.strip())
    assert members(*folder.glob("*.whl"))["vllm/extra.py"] == b"extra = 1\n"
    assert company.git("status", "--porcelain") == "M  README\n M app.py\n?? notes\n"
    company.check_a_clone()

    shutil.rmtree(folder)
    company.git("tag", tag)
    company.save()
    assert f"there is the tag {tag}" in gated.fails("release", status=1)


def test_every_way_in_and_parking_leave_the_rest_of_the_repository_alone(fork):
    source = fork.source()
    fork.git("tag", "v1.0.0", cwd=source)
    fork.commit("From a branch", engine_with(line_5="branch"), cwd=source)
    company = LargerRepository(fork)
    company.take("ml/vllm")
    installed = fork.folder / "site-packages"
    with zipfile.ZipFile(io.BytesIO(RELEASES[WHEEL_NAME])) as official:
        official.extractall(installed)
    write(installed, engine_with(line_15="installed"))
    script = 'echo "scripted = 1" >"$1/scripted.py"\n'
    write(company.top, {"docker/patches/extra.patch": DIFF, "docker/patch.sh": script})
    company.save()
    company.start_other_work()
    before = company.state()

    def run(*args):
        return fork.run("-C", "ml/vllm", *args, cwd=company.top)

    run("add", "docker/patches", "--fuzzy", "--base", "auto")
    run(*ADD_SCRIPT, "docker/patch.sh", "--", "{vllm}")
    run("add", "--installed", installed)
    run("add", "--git", source, "v1.0.0..main")
    run("park", "from-a-branch")
    run("unpark", "from-a-branch")
    run("park", "extra")
    run("doctor")

    files = members(fork.build())
    assert files["vllm/scripted.py"] == b"scripted = 1\n"
    expected = engine_with(line_5="branch", line_15="installed")
    assert files["vllm/engine.py"].decode() == expected["vllm/engine.py"]
    assert "vllm/extra.py" not in files
    assert company.state() == before
    changed = company.git("status", "--porcelain", "--untracked-files=all", "ml").splitlines()
    assert {Path(row[3:]).parent for row in changed} == {Path("ml/vllm/patchset/vllm")}
    company.save()
    company.check_a_clone()


def test_a_variant_is_resolved_across_a_prune_and_then_built_and_run(fork):
    fork.add_patch("ours", engine_with(line_9="ours"))
    fork.release("1.1.0", engine_with(line_9="theirs"), requires="")
    fork.pretend_to_have_a_gpu()
    company = LargerRepository(fork)
    company.take("ml/vllm")
    company.save()
    company.start_other_work()
    before = company.state()

    fork.run("build", "--for", "1.1.0", status=1)
    fork.run("rebase", "--for", "1.1.0", status=1)
    listing = fork.run("cache", "--json", cwd=company.top).stdout
    assert f"a stopped rebase in {fork.root}" in listing
    fork.run("cache", "prune", "--older-than", "0", cwd=company.top)
    write(fork.work, both := engine_with(line_9="both"))
    fork.git("add", *both)
    fork.run("rebase", "--continue")

    assert b"'both'" in members(fork.build("--for", "1.1.0"))["vllm/engine.py"]
    program = "from vllm import engine; print(engine.line_9)"
    assert fork.run("run", "--for", "1.1.0", "--", "python", "-c", program).stdout == "both\n"
    assert company.state() == before
    assert company.git("status", "--porcelain", "ml") == "?? ml/vllm/patchset/resolutions/\n"


def test_two_forks_and_a_linked_worktree_each_have_their_own_rebase(fork):
    fork.add_patch("ours", engine_with(line_9="ours"))
    fork.release("1.1.0", engine_with(line_9="theirs"))
    company = LargerRepository(fork)
    before = company.state()
    one, two, linked = company.top / "forks/one", company.top / "forks/two", fork.folder / "linked"
    for folder in (one, two):
        fork.run("init", folder)
        assert not (folder / ".git").exists()
    assert company.state() == before
    assert snapshot(company.top / ".github").keys() == {
        f"workflows/forks-{name}-{workflow}.yml"
        for name in ("one", "two")
        for workflow in ("ci", "nightly", "release")
    }
    company.save()
    company.git("worktree", "add", linked)

    fork.run("rebase", cwd=one, status=1)

    for other in (two, linked / "forks/one"):
        assert fork.report("status", cwd=other)["rebase"] is None
        fork.run("rebase", cwd=other, status=1)
        fork.run("rebase", "--skip", cwd=other)
    assert fork.report("status", cwd=one)["rebase"]["patch"] == "ours.patch"
    assert company.git("status", "--porcelain", cwd=linked).count("forks/one/patchset/") == 3
    company.save()
    company.check_a_clone()

    shutil.rmtree(one)
    fork.run("init", one)
    assert fork.report("status", cwd=one)["rebase"] is None


def test_init_makes_a_repository_where_the_larger_one_would_not_track_the_fork(fork):
    company = LargerRepository(fork)
    write(company.top, {".gitignore": "scratch/\n"})
    company.git("init", "-q", "own")
    for name in ("scratch/ignored", "own"):
        fork.run("init", company.top / name)
        assert COMMIT in company.git("ls-files", "--stage", cwd=company.top / name)
    assert not company.has(".github")


def test_no_workflow_is_replaced_unasked(fork):
    company = LargerRepository(fork)
    write(company.top, {".github/workflows/one-ci.yml": "name: theirs\n"})
    assert "one-ci.yml" in fork.fails("init", company.top / "one")
    assert "cannot name the folder" in fork.fails("init", company.top / "${{ x }}")
    assert company.git("status", "--porcelain") == "?? .github/\n"
    company.take("one")
    assert "--force" in fork.fails("workflows")
    assert snapshot(company.top / ".github") == {"workflows/one-ci.yml": b"name: theirs\n"}
    assert (
        str(company.top / ".github/workflows/one-ci.yml") in fork.run("workflows", "--force").stdout
    )
    assert (fork.root / ".github/prepare").exists()
    (copy,) = company.top.rglob("discarded/*-one-ci.yml")
    assert copy.read_text() == "name: theirs\n"
    assert fork.run("workflows").stdout == ""


def test_a_submodule_that_the_user_declares_follows_the_pin(fork):
    company = LargerRepository(fork)
    company.take("one")
    company.git("config", "-f.gitmodules", "submodule.mine.path", "one/upstream")
    declared = (company.top / ".gitmodules").read_text()
    assert "the gitlink is missing" in fork.fails("sync", "--check", status=1)
    fork.run("sync")
    assert fork.report("status")["upstream"] == {
        "commit": COMMIT,
        "gitlink": COMMIT,
        "problems": [],
    }
    assert (company.top / ".gitmodules").read_text() == declared


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (None, b"/upstream/\n/work/\n/dist/\n"),
        (b"work\n/dist/", b"work\n/dist/\n/upstream/\n"),
        (b"\xef\xbb\xbf/work/\r\n/dist/\r\n", b"/work/\r\n/dist/\r\n/upstream/\r\n"),
    ],
    ids=["absent", "no last newline", "bom and crlf"],
)
def test_sync_completes_the_forks_gitignore(fork, saved, expected):
    company = LargerRepository(fork)
    company.take("one")
    write(fork.root, {".gitignore": saved})
    fork.run("sync")
    assert (fork.root / ".gitignore").read_bytes() == expected
    assert company.git("status", "--porcelain", "one/upstream") == ""


def test_what_d80f3b6_left_in_the_fork_opens_and_what_git_took_of_it_is_given_back(old):
    unpack("stopped-rebase", old)
    state = (old.root / ".git/vllm-fork").rename(old.root / ".vllm-fork")
    shutil.copytree(STORED / "resolutions", state / "resolutions", dirs_exist_ok=True)
    (state / "resolutions/a5e202eecee5c430.json").unlink()  # Only rebase.json has that decision.
    company = LargerRepository(old)
    company.take("one")
    company.git("update-index", "--add", "--cacheinfo", f"160000,{COMMIT},one/upstream")
    (old.root / "upstream").mkdir()
    company.save()
    message = old.fails("sync", "--check", status=1)
    assert "git tracks one/upstream by mistake" in message
    assert "one/.vllm-fork/rebase.json" in message

    write(old.work, {"vllm/logo.bin": b"\0both"})
    old.git("add", "vllm/logo.bin")
    outcomes = old.outcomes("rebase", "--continue")

    assert list(outcomes.values()) == ["manual", "manual", "remembered"]
    old.run("sync", "--check")
    company.save()
    company.check_a_clone()
    assert len(list(old.root.glob(".vllm-fork/resolutions/*.json"))) >= 2
