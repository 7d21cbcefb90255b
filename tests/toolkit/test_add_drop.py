import codecs
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import miniature
from sandbox import engine_with, members, snapshot, write

pytestmark = pytest.mark.slow

CHANGE = engine_with(line_2="ours") | {"vllm/sub/new.py": "new = 1\n"}


def committed(fork, files=CHANGE, message="[Bugfix] Do it\n\nBecause."):
    fork.commit(message, files, cwd=fork.source())
    return fork.git("format-patch", "-1", "--stdout", cwd=fork.source())


def saved(fork, content, name="change.patch"):
    write(fork.folder, {name: content})
    return fork.folder / name


def plain_diff(fork, old, new):
    """What `diff -ruN old new` prints for two copies of the package."""
    folder = fork.folder
    for copy, changes in (old, {}), (new, CHANGE):
        files = {p: t for p, t in (miniature.VLLM | changes).items() if p.startswith("vllm/")}
        write(folder / copy, {path.removeprefix("vllm/"): text for path, text in files.items()})
    return subprocess.run(["diff", "-ruN", old, new], cwd=folder, capture_output=True).stdout


def git_diff_of_copies(fork, old, new, inner=""):
    """What `git diff --no-index old new` prints for two folders with the package in `inner`."""
    plain_diff(fork, f"{old}/{inner}", f"{new}/{inner}")
    return fork.git("diff", "--no-index", old, new, cwd=fork.folder, check=False)


def git_diff_in(fork, folder):
    """A git diff from a repository that has the package in `folder`."""
    return git_diff(fork).replace(" a/", f" a/{folder}/").replace(" b/", f" b/{folder}/")


def git_diff(fork, *settings):
    committed(fork)
    return fork.git(*settings, "diff", "HEAD~1", cwd=fork.source())


def holds(fork, files):
    fork.run("edit")
    return all((fork.work / path).read_bytes().decode() == text for path, text in files.items())


FORMS = {
    "format-patch": committed,
    "git diff": git_diff,
    "no prefix": lambda f: git_diff(f, "-c", "diff.noprefix=true"),
    "CRLF": lambda f: committed(f).replace("\n", "\r\n"),
    "some CRLF": lambda f: re.sub(r"(?m)^([+d].*)$", r"\1\r", committed(f)),
    "mark, no newline": lambda f: codecs.BOM_UTF8 + git_diff(f).encode().rstrip(b"\n"),
    "repository": lambda f: plain_diff(f, "a/vllm", "b/vllm"),
    "site-packages": lambda f: plain_diff(f, "vllm.orig", "vllm"),
    "vllm folder": lambda f: plain_diff(f, "a", "b"),
    "absolute": lambda f: plain_diff(
        f, f.folder / "backup/vllm", f.folder / "lib/python3.12/site-packages/vllm"
    ),
    "git, site-packages": lambda f: git_diff_in(f, "lib/python3.12/site-packages"),
    "git, a checkout named vllm": lambda f: git_diff_in(f, "vllm"),
    "git, two copies": lambda f: git_diff_of_copies(f, "old", "newer", "vllm"),
    "git, two packages": lambda f: git_diff_of_copies(f, "old", "newer"),
    "git, a backup": lambda f: git_diff_of_copies(f, "vllm.orig", "vllm"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_patch_as_people_have_it(fork, form):
    fork.run("add", saved(fork, FORMS[form](fork)))
    assert holds(fork, CHANGE)
    assert fork.git("diff", "--name-only", "pin").split() == list(CHANGE)
    assert "(no Upstream-Status)" in fork.run("status").stdout


def new_file(path, text="new = 1"):
    header = f"diff --git a/{path} b/{path}\nnew file mode 100644\n"
    return f"{header}--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+{text}\n"


def test_a_new_file_reaches_the_wheel_or_is_named(fork):
    places = {
        "site-packages/vllm/a.py": "vllm/a.py",
        "new/vllm/sub/b.py": "vllm/sub/b.py",
        "site-packages/vllm_plugin/c.py": "vllm_plugin/c.py",
        "tools/vllm/d.py": "tools/vllm/d.py",
        "plugins/e.py": "plugins/e.py",
    }
    added = fork.run("add", saved(fork, "".join(map(new_file, places))))
    assert set(fork.report("status")["series"]["vllm"][0]["files"]) == set(places.values())
    built = fork.run("build")
    assert members(built.stdout.strip()).keys() >= set(list(places.values())[:3])
    for messages in added.stderr, built.stderr:
        assert "will not be in the wheel:\n  plugins/e.py\nTo ship" in messages

    excluded = saved(fork, new_file("gemlite/vllm/f.py") + new_file("gemlite/g.py"))
    messages = fork.run("add", "--series", "gemlite", excluded).stderr
    assert "will not be in the wheel:\n  gemlite/vllm/f.py\nTo ship" in messages


def test_a_rename_and_a_mode_between_two_copies(fork):
    diff = (
        "diff --git a/old/vllm/cli.py b/newer/vllm/cli.py\nold mode 100644\nnew mode 100755\n"
        "diff --git a/old/vllm/hidden.py b/newer/vllm/shown.py\nsimilarity index 100%\n"
        "rename from old/vllm/hidden.py\nrename to newer/vllm/shown.py\n"
    )
    fork.run("add", saved(fork, diff))
    (patch,) = fork.report("status")["series"]["vllm"]
    assert patch["files"] == ["vllm/cli.py", "vllm/hidden.py", "vllm/shown.py"]


def test_leftovers_stay_out(fork):
    leftovers = [f"vllm/engine.py.{ending}" for ending in ("bak", "orig", "rej")]
    mailbox = committed(fork, CHANGE | dict.fromkeys(leftovers, "old\n"))
    mailbox += committed(fork, {leftovers[0]: "line_1 = 1\n", leftovers[1]: None}, "Only those")
    renamed = {"vllm/envs.py": None, "vllm/envs.py.bak": miniature.ENVS, "vllm/b.py": "b = 1\n"}
    mailbox += committed(fork, renamed, "Move it aside")

    messages = fork.run("add", saved(fork, mailbox)).stderr

    listed = messages.partition("these leftovers are left out:")[2]
    assert all(f"\n  {path}\n" in listed for path in [*leftovers, "vllm/envs.py.bak"])
    patches = fork.report("status")["series"]["vllm"]
    assert [patch["files"] for patch in patches] == [list(CHANGE), ["vllm/b.py", "vllm/envs.py"]]
    assert "nothing to add" in fork.fails("add", saved(fork, new_file("vllm/cli.py.orig")))
    relative = "--- ../old/cli.py.rej\n+++ ./cli.py.rej\n@@ -0,0 +1 @@\n+x\n"
    assert "nothing to add" in fork.fails("add", saved(fork, relative))


def test_leftovers_that_were_put_in_by_hand_ship_with_a_warning(fork):
    fork.add_patch("ours", {"vllm/engine.py.bak": "old\n"})
    write(fork.patchset, {"overlay/ours/a.py.orig": ""})
    expected = "look like leftovers:\n  ours/a.py.orig\n  vllm/engine.py.bak\n"
    assert expected in fork.run("build").stderr


def test_a_damaged_first_line_does_not_cost_the_message(fork):
    fork.run("add", saved(fork, committed(fork).replace(" ", "\xa0", 1)))
    assert fork.report("status")["series"]["vllm"][0]["subject"] == "[Bugfix] Do it"


def test_one_file_diffed_against_its_backup(fork):
    write(fork.folder, {"engine.py.orig": miniature.ENGINE, "engine.py": CHANGE["vllm/engine.py"]})
    command = ["diff", "-u", "engine.py.orig", "engine.py"]
    diff = subprocess.run(command, cwd=fork.folder, capture_output=True).stdout
    fork.run("add", saved(fork, diff, "0001-My fix.diff"))
    assert (fork.patchset / "vllm/series").read_text() == "my-fix.patch\n"
    assert holds(fork, engine_with(line_2="ours"))


def test_a_mailbox_a_url_and_a_pull_request_number(fork):
    site = fork.index.url.removesuffix("/simple/")
    write(fork.root, {".gitmodules": f'[submodule "upstream"]\n\turl = {site}/org/vllm.git\n'})
    mailbox = committed(fork) + committed(fork, engine_with(line_2="again"), "Do it again")
    fork.index.pages = {
        "/org/vllm/pull/12.patch": mailbox.encode(),
        "/org/vllm/pull/12.diff": fork.git("diff", "HEAD~2", cwd=fork.source()).encode(),
        "/org/vllm/pull/13.patch": committed(fork, {"vllm/b.py": "b = 1\n"}, "Add b").encode(),
        "/org/vllm/pull/13.diff": fork.git("diff", "HEAD~1", cwd=fork.source()).encode(),
        "/c.diff": committed(fork, {"vllm/c.py": "c = 1\n"}, "Add c").encode(),
        "/login": b"<html>Sign in</html>",
    }
    fork.run("add", "12", f"{site}/org/vllm/pull/13/files")
    fork.run("add", f"{site}/c.diff")
    patches = fork.report("status")["series"]["vllm"]
    assert [(patch["subject"], patch["upstream_status"]) for patch in patches] == [
        ("[Bugfix] Do it", f"Submitted [{site}/org/vllm/pull/12]"),
        ("Do it again", f"Submitted [{site}/org/vllm/pull/12]"),
        ("Add b", f"Submitted [{site}/org/vllm/pull/13]"),
        ("Add c", None),
    ]
    assert holds(fork, engine_with(line_2="again"))
    assert "404" in fork.fails("add", "#14")
    assert "holds no diff" in fork.fails("add", f"{site}/login")


def test_each_page_that_github_has_for_a_change(fork):
    site = fork.index.url.removesuffix("/simple/") + "/org/vllm"
    pages = {
        "pull/1/changes": "pull/1",
        "pull/2/files?diff=split&w=1#r5": "pull/2",
        "pull/3/commits/abc3": "commit/abc3",
        "pull/4/changes/abc4?w=1": "commit/abc4",
        "commit/abc5?diff=unified": "commit/abc5",
        "compare/main...them:fix/it?expand=1": "compare/main...them:fix/it",
        "compare/a...b.patch#top": "compare/a...b",
    }
    for number, path in enumerate(pages.values()):
        mail = committed(fork, {f"vllm/new{number}.py": "new = 1\n"}, f"Add {number}")
        diff = fork.git("diff", "HEAD~", cwd=fork.source())
        fork.index.pages[f"/org/vllm/{path}.patch"] = mail.encode()
        fork.index.pages[f"/org/vllm/{path}.diff"] = diff.encode()

    fork.run("add", *(f"{site}/{page}" for page in pages))

    patches = fork.report("status")["series"]["vllm"]
    assert [patch["subject"] for patch in patches] == [f"Add {n}" for n in range(len(pages))]
    assert patches[2]["upstream_status"] == f"Submitted [{site}/pull/3]"
    assert "shows a range" in fork.fails("add", f"{site}/pull/1/changes/abc1..abc2")


def test_a_patch_for_another_release_is_rebased(fork):
    older = engine_with(line_3="older")
    fork.release("0.9.0", older)
    fork.commit("Older", older, cwd=fork.source())
    patch = saved(fork, committed(fork, engine_with(line_2="ours", line_3="older")))
    assert "--base VERSION" in fork.fails("add", patch)
    assert fork.outcomes("add", patch, "--base", "0.9.0") == {"change": "resolved"}
    assert holds(fork, engine_with(line_2="ours"))
    assert fork.report("status")["pins"]["vllm"]["version"] == "1.0.0"


def test_a_patch_for_stock_is_merged_onto_the_series(fork):
    fork.add_patch("ours", engine_with(line_2="ours"))
    fork.git("reset", "--hard", "HEAD~1", cwd=fork.source())
    fork.run("add", saved(fork, committed(fork, engine_with(line_3="beside"))))
    fork.git("reset", "--hard", "HEAD~1", cwd=fork.source())
    clash = saved(fork, committed(fork, engine_with(line_2="theirs")))
    assert fork.outcomes("add", clash, status=1) == {"change-2": "conflict"}
    write(fork.work, engine_with(line_2="both", line_3="beside"))
    fork.git("add", "-u")
    fork.run("rebase", "--continue")
    listing = (fork.patchset / "vllm/series").read_text()
    assert listing == "ours.patch\nchange.patch\nchange-2.patch\n"
    assert holds(fork, engine_with(line_2="both", line_3="beside"))


def test_refusals_name_their_cause_and_change_nothing(fork):
    def one_line(path, old="from_another_repository = True"):
        return f"--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+new\n"

    good = committed(fork)
    fork.run("add", saved(fork, good))
    before = snapshot(fork.patchset)
    for cause, content in {
        "the wheel has but the source lacks": one_line("vllm/third_party/fetched/kernel.py"),
        "vllm/_version.py, which the wheel has": one_line("vllm/_version.py"),
        "vllm/absent.py, which is not in the source": one_line("vllm/absent.py"),
        "hunk 1 of vllm/cli.py": one_line("vllm/cli.py"),
        "outside the source tree": "--- /dev/null\n+++ b/../x\n@@ -0,0 +1 @@\n+x\n",
        "does not have the number of lines": good.replace("+line_2", "+more\n+line_2"),
        "git diff --binary": "diff --git a/x b/x\nindex 1..2\nBinary files a/x and b/x differ\n",
        "holds no diff": "",
    }.items():
        assert cause in fork.fails("add", saved(fork, content))
    assert "Nothing was added" in fork.run("add", saved(fork, good), status=1).stderr
    assert "No such file" in fork.fails("add", "absent.patch")
    assert snapshot(fork.patchset) == before


def test_awkward_patches_survive_add_edit_export_and_rebase(fork):
    quoted = "diff --git a/x b/x\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b"
    commits = {
        f"[Bugfix] Quote a diff\n\nBefore\n---\n\n{quoted}\nAfter": engine_with(line_1=0),
        "Change a CRLF file": {"vllm/crlf.txt": "one\r\ntwo\r\nthree \r\n"},
        "Binary, mode, link": {"vllm/logo.bin": b"\0\xff", "vllm/cli.py": 0o755, "l": Path("vllm")},
        "Rename": {"vllm/envs.py": None, 'vllm/é "2".py': miniature.ENVS, "vllm/empty.py": ""},
    }
    mailbox = "".join(committed(fork, files, message) for message, files in commits.items())
    log = ("log", f"-{len(commits)}", "--raw", "--no-abbrev", "--format=%an %ae %ai %B")
    written = fork.git(*log, cwd=fork.source())
    # The fork lies inside another repository, whose settings would change every diff.
    fork.git("init", "-q", cwd=fork.folder)
    write(fork.folder, {"home/.gitconfig": "[diff]\nnoprefix = true\n[core]\nautocrlf = input\n"})
    fork.release("1.1.0", {"vllm/crlf.txt": "zero\r\n0\r\none\r\ntwo\r\n"} | engine_with(line_9=0))

    fork.run("add", saved(fork, mailbox))
    added = snapshot(fork.patchset)
    fork.run("edit")
    assert fork.git(*log) == written
    fork.run("export", "--force")
    assert snapshot(fork.patchset) == added
    fork.run("rebase")
    assert holds(fork, {"vllm/crlf.txt": "zero\r\n0\r\none\r\ntwo\r\nthree \r\n"})
    fork.run("rebase", "--to", "1.0.0")
    shutil.rmtree(fork.work)
    fork.run("edit")
    assert fork.git(*log) == written


def test_a_patch_to_a_crlf_file_that_lost_its_line_ends(fork):
    change = {"vllm/crlf.txt": "one\r\nnew\r\ntwo\r\n"}
    fork.run("add", saved(fork, committed(fork, change).replace("\r\n", "\n")))
    assert holds(fork, change)


def test_drop_fits_the_later_patches_or_says_which_depend_on_it(fork):
    fork.add_patch("first", engine_with(line_2="first"))
    fork.add_patch("beside", engine_with(line_2="first", line_3="beside"))
    fork.add_patch("on-top", engine_with(line_2="first", line_3="on top"))
    before = snapshot(fork.patchset)
    assert "did you mean first.patch" in fork.fails("drop", "frist.patch")
    assert "on-top.patch: vllm/engine.py" in fork.fails("drop", "beside", status=1)
    assert snapshot(fork.patchset) == before

    assert "removed patchset/vllm/first.patch" in fork.run("drop", "first").stdout

    assert holds(fork, engine_with(line_3="on top"))
    kept = fork.root / ".git/vllm-fork/replaced/vllm/first.patch"
    assert kept.read_bytes() == before["vllm/first.patch"]


def test_drop_mends_a_series_with_a_damaged_patch(fork):
    fork.add_patch("good", engine_with(line_2="good"))
    write(fork.patchset, {"vllm/bad.patch": "?", "vllm/series": "bad.patch\ngood.patch\n"})
    fork.run("drop", "patchset/vllm/bad.patch")
    assert holds(fork, engine_with(line_2="good"))


def test_another_damaged_patch_does_not_waive_the_check(fork):
    fork.add_patch("base", {"vllm/new.py": "x = 1\n"})
    fork.add_patch("needs-base", {"vllm/new.py": "x = 2\n"})
    fork.add_patch("stale", engine_with(line_30="ours"))
    fork.add_patch("malformed", {"vllm/other.py": "y = 1\n"})
    stale = (fork.patchset / "vllm/stale.patch").read_text().replace("line_29 = 29", "line_29 = 0")
    write(fork.patchset, {"vllm/stale.patch": stale, "vllm/malformed.patch": "?"})
    before = snapshot(fork.patchset)

    assert "apply only with it:\n  needs-base.patch\n" in fork.fails("drop", "base", status=1)
    refusal = fork.fails("drop", "needs-base", status=1)
    assert "do not apply:\n  stale.patch\n  malformed.patch\n" in refusal
    assert snapshot(fork.patchset) == before

    assert "without it:\n  malformed.patch\n" in fork.run("drop", "stale").stderr
    assert "without it:\n  needs-base.patch\n" in fork.run("drop", "base", "--no-verify").stderr
    assert (fork.patchset / "vllm/series").read_text() == "needs-base.patch\nmalformed.patch\n"
