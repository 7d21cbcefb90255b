"""`add` takes exactly what it was given, or names what it did not take."""

import io
import zipfile

import pytest

import miniature
from sandbox import ADD_SCRIPT, engine_with, snapshot, write
from vllm_fork.errors import ForkError
from vllm_fork.intake import hunks, patch_folder, sources
from vllm_fork.patchset import patch

DIFF = """\
--- a/vllm/cli.py
+++ b/vllm/cli.py
@@ -1,2 +1,2 @@
 def main():
-    print('stock')
+    pass
"""


def saved(folder, content):
    write(folder, {"change.patch": content})
    return folder / "change.patch"


def read(folder, content):
    (incoming,) = sources.read(str(saved(folder, content)), None)
    return incoming.patch


def engine(fork):
    return {"vllm/engine.py": fork.patched("vllm/engine.py").decode()}


def subjects(fork):
    return [patch["subject"] for patch in fork.report("status")["series"]["vllm"]]


def install(fork, changes, **options):
    zipfile.ZipFile(io.BytesIO(miniature.official_wheel(**options))).extractall(
        fork.folder / "site"
    )
    write(fork.folder / "site", changes)
    return fork.folder / "site"


@pytest.mark.parametrize(
    ("hunk", "result"),
    [
        ("@@ -1 +1 @@\n-a\n+x\n", b"x\nb\na\n"),
        ("@@ -3 +1 @@\n-a\n+x\n", b"a\nb\nx\n"),
        ("@@ -9 +9 @@\n-b\n+x\n", b"a\nx\na\n"),
        ("@@ -2 +2 @@\n-a\n+x\n", "fits at lines 1, 3 alike"),
        ("@@ -1,0 +2 @@\n+x\n", "has no context"),
        ("@@ -2 +2,2 @@\n b\n+x\n", "does not match"),
    ],
)
def test_a_hunk_goes_to_the_one_place_that_it_can_mean(hunk, result):
    (file,) = patch.parse("f", f"--- a/f\n+++ b/f\n{hunk}".encode()).files
    if isinstance(result, bytes):
        assert hunks.apply(b"a\nb\na\n", file.hunks, False) == result
    else:
        with pytest.raises(hunks.Rejected, match=result):
            hunks.apply(b"a\nb\na\n", file.hunks, False)


@pytest.mark.slow
def test_an_insertion_without_context_needs_a_blob_id_or_is_reported_as_a_guess(fork):
    wanted = {"vllm/engine.py": miniature.ENGINE.replace("line_9 ", "new = 1\nline_9 ")}
    write(fork.source(), wanted)
    with_id = fork.git("diff", "-U0", cwd=fork.source())
    bare, before = saved(fork.folder, with_id[with_id.index("--- ") :]), snapshot(fork.patchset)
    assert "--fuzzy" in fork.fails("add", bare)
    (added,) = fork.report("add", "--fuzzy", bare)["patches"]
    assert "landed at line 9, with no context" in added["warnings"][0]["detail"]
    write(fork.patchset, before | {"vllm/change.patch": None})
    fork.run("add", saved(fork.folder, with_id))
    assert engine(fork) == wanted


@pytest.mark.parametrize(
    "header",
    [
        "From: Ada <ada@example.com>\nDescription: Do less\n It was noisy.\n .\n Very.\nBug: 7\n\n",
        "Description: Do less\n It was noisy.\n .\n Very.\n"
        "Author: Ada <ada@example.com>\nBug: 7\n---\n",
        "From: Ada <ada@example.com>\nSubject: Do less\nBug: 7\n\nIt was noisy.\n\nVery.\n",
        "Received: by a server\nFrom: Ada <ada@example.com>\nSubject: Do less\nX-Spam: no\n"
        "Bug: 7\n\nIt was noisy.\n\nVery.\n",
    ],
)
def test_the_fields_of_a_quilt_header_stay_in_the_message(tmp_path, header):
    description = read(tmp_path, header + DIFF).description
    assert description.message == "Do less\n\nIt was noisy.\n\nVery.\n\nBug: 7\n"
    assert (description.author, description.email) == ("Ada", "ada@example.com")


@pytest.mark.parametrize("line_end", ["\r", " \n", "  \r\n"])
def test_other_line_ends_give_the_same_patch(tmp_path, line_end):
    assert read(tmp_path, DIFF.replace("\n", line_end)).files == read(tmp_path, DIFF).files


def test_an_empty_patch_in_a_folder_is_named_and_a_cut_one_is_refused(tmp_path, capsys):
    stgit = "Later\n\nFrom: Ada <ada@example.com>\n\n\n---\n 0 files changed\n\n"
    write(tmp_path, {"1.patch": "", "2.patch": DIFF, "3.patch": stgit})
    assert patch_folder.list_patches(tmp_path) == [tmp_path / "2.patch"]
    assert capsys.readouterr().err.count("which is an empty patch") == 2
    write(tmp_path, {"3.patch": stgit.replace("0 files changed", "vllm/cli.py | 2 +-")})
    with pytest.raises(ForkError, match=r"3\.patch holds no diff"):
        sources.read(str(tmp_path), None)


@pytest.mark.slow
def test_a_date_of_1970_neither_creates_nor_deletes_a_file_that_is_there(fork):
    def header(path):
        return "".join(f"{side}/{path}\t1970-01-01 00:00:01 +0000\n" for side in ("--- a", "+++ b"))

    filled = header("vllm/third_party/__init__.py") + "@@ -0,0 +1 @@\n+fast = True\n"
    emptied = header("vllm/hidden.py") + "@@ -1 +0,0 @@\n-ignored_by_git = True\n"
    fork.run("add", saved(fork.folder, filled + emptied))
    assert fork.patched("vllm/third_party/__init__.py") == b"fast = True\n"
    assert (fork.work / "vllm/hidden.py").read_bytes() == b""


@pytest.mark.slow
def test_a_pull_request_with_a_merge_ends_with_the_code_that_it_has(fork):
    source, site = fork.source(), fork.index.url.removesuffix("/simple/")
    fork.git("checkout", "-q", "-b", "request", cwd=source)
    fork.commit("Ours", engine_with(line_2=100) | {"vllm/logo.bin": b"\0new"}, cwd=source)
    fork.git("checkout", "-q", "main", cwd=source)
    fork.commit("Main", {"README.md": "More\n"}, cwd=source)
    fork.git("checkout", "-q", "request", cwd=source)
    fork.git("merge", "--no-commit", "main", cwd=source)
    fork.commit("Merge", engine_with(line_2=4096), cwd=source)
    fork.index.pages = {
        "/pull/7.patch?token=hunter2": fork.git(
            "format-patch", "--stdout", "main", cwd=source
        ).encode(),
        "/pull/7.diff?token=hunter2": fork.git("diff", "main...", cwd=source).encode(),
    }

    messages = fork.run("add", f"{site}/pull/7.patch?token=hunter2").stderr

    assert "hunter2" not in messages
    assert subjects(fork) == ["Ours", "Keep what the branch's merges changed"]
    assert engine(fork) == engine_with(line_2=4096)
    assert (fork.work / "vllm/logo.bin").read_bytes() == b"\0new"


@pytest.mark.slow
def test_a_partial_clone_is_merged_from_its_base_with_its_paths_as_they_are(fork):
    source, clone = fork.source(), fork.folder / "partial"
    fork.commit("Older", engine_with(line_3="older") | {"README.md": "Older\n"}, cwd=source)
    fork.commit("Ours", engine_with(line_3="older", line_5="ours"), cwd=source)
    fork.commit("Beside the package", {"third_party/notes.txt": "Ours\n"}, cwd=source)
    fork.git("config", "uploadpack.allowFilter", "true", cwd=source)
    fork.git("clone", "-qn", "--filter=blob:none", source.as_uri(), clone, cwd=fork.folder)

    fork.run("add", "--git", clone, "main~2..main")

    assert engine(fork) == engine_with(line_5="ours")
    assert (fork.work / "third_party/notes.txt").exists()


@pytest.mark.slow
def test_a_patch_for_another_package_is_not_put_down_to_another_release(fork):
    message = fork.fails("add", saved(fork.folder, DIFF.replace("vllm/", "flashinfer/")))
    assert "another package" in message
    assert "--base" not in message


@pytest.mark.slow
def test_a_whole_file_of_an_older_release_does_not_undo_upstreams_changes(fork):
    fork.release("0.9.0", engine_with(line_9="older"))
    fork.release("0.8.0", engine_with(line_9="older", line_20="oldest"))
    site = install(fork, engine_with(line_2="ours", line_9="older", line_20="oldest"))
    assert "vllm/engine.py is nearer to vllm 0.8.0" in fork.fails("add", "--installed", site)
    fork.run("add", "--installed", site, "--base", "0.8.0")
    assert engine(fork) == engine_with(line_2="ours")


@pytest.mark.slow
def test_a_whole_stock_file_does_not_undo_the_series(fork):
    fork.add_patch("first", engine_with(line_30="first"))
    write(fork.folder, engine_with(line_2="ours"))
    write(fork.folder, {"copy.sh": f"cp {fork.folder}/vllm/engine.py vllm/\n"})
    add = (*ADD_SCRIPT, fork.folder / "copy.sh")
    assert "Add --base 1.0.0" in fork.fails(*add)
    fork.run(*add, "--base", "1.0.0")
    assert engine(fork) == engine_with(line_2="ours", line_30="first")


@pytest.mark.slow
def test_all_that_an_install_has_beyond_its_patch_is_named(fork):
    built = {f"vllm/_ext{number}.so": "\0" for number in range(12)}
    built["vllm/third_party/fetched/kernel.py"] = "fixed = 1\n"
    ours = {"ours/__init__.py": "hot_fix = 1\n", "ours/new.py": "", "vllm/core": ""}
    site = install(fork, engine_with(line_2="ours") | built | ours, version="1.0.0+cu129")
    write(site, {"vllm-1.0.0+cu129.dist-info/RECORD": None})
    (site / "vllm/vllm").symlink_to("../vllm")
    with (site / "vllm/core").open("wb") as file:
        file.truncate(2**36)
    assert "vllm/core is larger than the limit" in fork.fails("add", "--installed", site)

    messages = fork.run("add", "--installed", site, "--exclude", "core").stderr

    assert [path for path in [*built, *ours] if f"\n  {path}\n" not in messages] == []
    assert "vllm/vllm is a link to a folder that it lies in" in messages
    assert fork.report("status")["series"]["vllm"][0]["files"] == ["vllm/engine.py"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["overlay/ours/core", "fork.toml", "vllm/series"])
def test_a_huge_file_in_the_patchset_is_refused_by_name(fork, name):
    with (fork.patchset / name).open("ab") as file:
        file.truncate(2**36)
    assert name.removeprefix("overlay/") in fork.fails("status")
