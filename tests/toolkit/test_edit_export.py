import shutil
from pathlib import Path

import pytest

from sandbox import engine_with, snapshot, write


@pytest.fixture
def opened(fork):
    """Three patches in git's own format, two of them to one file, open for editing."""
    fork.add_patch("first", engine_with(line_2="first"))
    fork.add_patch("second", engine_with(line_2="first", line_30="second"))
    fork.add_patch("third", {"vllm/third.py": "third = 3\n"})
    listing = "# Heading\n\nfirst.patch  # inline\n# On the second\nsecond.patch\nthird.patch\n"
    write(fork.patchset, {"vllm/series": listing})
    assert fork.run("edit").stdout == f"{fork.work}\n"
    return fork


def changed_by_export(fork, *args):
    before = snapshot(fork.patchset)
    fork.run("export", *args)
    after = snapshot(fork.patchset)
    return sorted(path for path in before | after if before.get(path) != after.get(path))


def rebase(fork, script, *options):
    fork.git("rebase", "-i", *options, env={"GIT_SEQUENCE_EDITOR": script, "GIT_EDITOR": "true"})


def test_no_change_leaves_every_byte(opened):
    assert opened.git("log", "--format=%s", "pin..").split("\n")[:-1] == [
        "Do third",
        "Do second",
        "Do first",
    ]
    assert changed_by_export(opened) == []
    rebase(opened, "true", "--force-rebase", "--committer-date-is-author-date")
    opened.git("commit", "--amend", "--no-edit", env={"GIT_COMMITTER_NAME": "Someone else"})
    opened.run("export", "--check")
    assert changed_by_export(opened) == []


def test_changing_one_patch_rewrites_only_that_patch(opened):
    shifted = "import new\nimport lines\n" + (opened.work / "vllm/engine.py").read_text()
    opened.commit("fixup! Do first", {"vllm/engine.py": shifted})
    assert "still to be squashed" in opened.fails("export")
    rebase(opened, "true", "--autosquash")
    assert "changed patchset/vllm/first.patch" in opened.fails("export", "--check", status=1)

    assert changed_by_export(opened) == ["vllm/first.patch"]

    shutil.rmtree(opened.work)
    opened.run("edit")
    assert (opened.work / "vllm/engine.py").read_text() == shifted


def test_rewording_keeps_the_name(opened):
    opened.commit("Another subject", {"vllm/third.py": "third = 'three'\n"}, "--amend")
    assert changed_by_export(opened) == ["vllm/third.patch"]


def test_reorder_drop_and_add_keep_the_comments(opened):
    rebase(opened, "sed -i -e '1{h;d}' -e 2G -e 3d")
    opened.commit("[Bugfix] Ünïcode/names: ok?", {"vllm/new.py": "new = 1\n"})
    new = "bugfix-unicode-names-ok.patch"
    assert changed_by_export(opened) == [f"vllm/{new}", "vllm/series", "vllm/third.patch"]
    assert (opened.patchset / "vllm/series").read_text() == (
        f"# Heading\n\n# On the second\nsecond.patch\nfirst.patch  # inline\n{new}\n"
    )


def test_awkward_commits_survive_export_and_plain_git_am(fork):
    fork.run("edit")
    quoted_diff = "diff --git a/x b/x\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b"
    commits = {
        f"[Bugfix] Quote a diff\n\nBefore\n---\n\n{quoted_diff}\n>From here\nAfter": engine_with(
            line_1=0
        ),
        "Change a CRLF file": {"vllm/crlf.txt": "one\r\ntwo = 2 \r\nthree\r\n"},
        "Binary, mode and link": {
            "vllm/logo.bin": b"\0\xff",
            "vllm/cli.py": 0o755,
            "docs/l": Path(".."),
        },
        "Rename and delete": {
            "vllm/envs.py": None,
            "vllm/launch.sh": None,
            'vllm/é "2".sh': "#!/bin/sh\n",
        },
        "Empty, Latin-1 and no newline": {"vllm/e m.py": "", "vllm/l.txt": b"\xe9\n-- \n--\nend"},
        "Remove lines that look like mail": {"vllm/l.txt": b"\xe9\n"},
    }
    for message, files in commits.items():
        fork.commit(message, files, '--author=Tést, A. "T" <t@example.invalid>')
    log = ("log", "--format=%T %an %ae %ai %B", "pin..")
    written, tree = fork.git(*log), fork.git("rev-parse", "HEAD^{tree}")
    fork.run("export")

    shutil.rmtree(fork.work)
    fork.run("edit")
    assert fork.git(*log) == written

    source, folder = fork.source(), fork.patchset / "vllm"
    fork.git("am", *(folder / name for name in (folder / "series").read_text().split()), cwd=source)
    assert fork.git("rev-parse", "HEAD^{tree}", cwd=source) == tree


@pytest.mark.parametrize(
    ("stop", "cause"),
    [
        (lambda fork: rebase(fork, "sed -i 1s/pick/edit/"), "A git rebase is under way"),
        (lambda fork: fork.git("checkout", "HEAD~2"), "not on a branch"),
        (lambda fork: write(fork.work, {"vllm/untracked.py": ""}), "uncommitted changes"),
        (lambda fork: fork.commit("Nothing", {}, "--allow-empty"), "changes nothing"),
    ],
    ids=["rebase", "detached", "uncommitted", "empty"],
)
def test_an_unfinished_edit_is_not_exported(opened, stop, cause):
    before = snapshot(opened.patchset)
    stop(opened)
    assert cause in opened.fails("export")
    assert snapshot(opened.patchset) == before


def test_unexported_work_is_never_overwritten(opened):
    opened.commit("Mine", {"vllm/mine.py": "mine = 1\n"})
    assert "commits that are not exported" in opened.run("edit").stderr
    assert "warning: work/vllm has commits that are not exported" in opened.run("build").stderr

    opened.add_patch("theirs", {"vllm/theirs.py": "theirs = 1\n"})
    assert "has changed since it was opened" in opened.fails("edit")
    assert "has changed since it was opened" in opened.fails("export")
    opened.git("clean", "-xdf", "work", cwd=opened.root)
    shutil.rmtree(opened.cache)
    assert opened.git("log", "-1", "--format=%s", "--stat").startswith("Mine")
    assert changed_by_export(opened, "--force") == [
        "vllm/mine.patch",
        "vllm/series",
        "vllm/theirs.patch",
    ]
    assert "theirs = 1" in (opened.root / ".git/vllm-fork/replaced/vllm/theirs.patch").read_text()


def test_a_clean_workspace_follows_the_patchset_and_never_reverts_it(opened):
    opened.add_patch("theirs", {"vllm/theirs.py": "theirs = 1\n"})
    assert changed_by_export(opened) == []
    opened.run("edit")
    assert (opened.work / "vllm/theirs.py").exists()


def test_both_series_export_together_from_inside_a_workspace(opened):
    opened.run("edit", "gemlite")
    gemlite = opened.work.with_name("gemlite")
    opened.commit("Fix", {"gemlite/__init__.py": "kernel = 'fixed'\n"}, cwd=gemlite)
    opened.commit("Fix", {"vllm/fix.py": "fix = 1\n"})
    report = opened.run("export", cwd=gemlite / "gemlite").stdout
    assert "added patchset/vllm/fix.patch" in report
    assert "added patchset/gemlite/fix.patch" in report


def test_the_users_git_settings_change_nothing(opened):
    opened.commit("Do third", {"vllm/third.py": "trailing = 'space' \n"}, "--amend")
    before = snapshot(opened.patchset)
    opened.run("export")
    expected = snapshot(opened.patchset)
    write(opened.patchset, before)

    settings = (
        "[diff]\nnoprefix = true\ncontext = 0\n[core]\nautocrlf = true\nabbrev = 4\n"
        "hooksPath = ~/hooks\n[apply]\nwhitespace = fix\n[commit]\ngpgSign = true\n"
        "[i18n]\nlogOutputEncoding = UTF-16\n"
    )
    home = opened.folder / "home"
    write(home, {".gitconfig": settings, ".config/git/attributes": "* binary\n"})
    for hook in ("post-checkout", "reference-transaction"):
        write(home, {f"hooks/{hook}": "#!/bin/sh\nexit 1\n"})
        write(home, {f"hooks/{hook}": 0o755})
    hostile = {"GIT_DIR": "/none", "GIT_INDEX_FILE": "/none", "GIT_DIFF_OPTS": "-u9", "LC_ALL": "C"}
    opened.run("export", "--force", env=hostile)
    assert snapshot(opened.patchset) == expected
    shutil.rmtree(opened.work)
    opened.run("edit", env=hostile)
    assert (opened.work / "vllm/third.py").read_bytes() == b"trailing = 'space' \n"


def test_unknown_and_unopened_series(fork):
    assert "This fork has: vllm, gemlite" in fork.fails("edit", "../gemlit")
    assert "Run `vllm-fork edit` first" in fork.fails("export")
    write(fork.work, {"notes.txt": "mine"})
    assert "did not make it" in fork.fails("edit")
