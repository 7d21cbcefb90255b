"""`add` of a folder and of a branch, with `--exclude` and `--base auto`."""

import re

import pytest

from sandbox import engine_with, snapshot, write

pytestmark = pytest.mark.slow


def committed(fork, message, files, *options):
    fork.commit(message, files, *options, cwd=fork.source())
    return fork.git("format-patch", "-1", "--stdout", cwd=fork.source())


def subjects(fork):
    return [patch["subject"] for patch in fork.report("status")["series"]["vllm"]]


def holds(fork, **lines):
    return fork.patched("vllm/engine.py").decode() == engine_with(**lines)["vllm/engine.py"]


@pytest.mark.parametrize("listed", [False, True])
def test_a_folder_in_the_order_of_its_series_or_its_names(fork, listed):
    first, second, third = (committed(fork, f"Step {n}", engine_with(line_2=n)) for n in "abc")
    noted = "Take the third step (at last). It helps.\n\n" + third[third.index("diff --git") :]
    files = {"2-x.patch": first, "9-x.diff": second, "10-x.patch": noted}
    if listed:
        files = {"z.patch": first, "more/y": second, "a b.patch": noted, "unlisted.patch": "?"}
        files["series"] = "\ufeff# Ours\r\nz.patch -p1\r\n\r\nmore/y  # why\r\na b.patch"
    noise = {"README.md": "", "apply.sh": "", "0000-cover-letter.patch": "", "2-x.patch.orig": ""}
    write(fork.folder / "patches", files | noise)

    messages = fork.run("add", fork.folder / "patches").stderr

    assert subjects(fork) == ["Step a", "Step b", "Take the third step (at last)"]
    assert holds(fork, line_2="c")
    assert (
        re.findall(r"\n  .*/patches/(.*)", messages) == ["apply.sh", "unlisted.patch"][: 1 + listed]
    )


def test_a_folder_goes_in_whole_or_not_at_all(fork):
    good = committed(fork, "Good", engine_with(line_2="ours"))
    folder, before = fork.folder / "patches", snapshot(fork.patchset)
    write(folder, {"1.patch": good, "2.patch": good.replace(" line_1 = 1", " line_1 = 0")})
    assert "2.patch does not apply" in fork.fails("add", folder)
    assert "describes one patch" in fork.fails(
        "add", "-m", "Both", folder / "1.patch", saved(fork, committed(fork, "B", {"vllm/b": "b"}))
    )
    write(folder, {"series": "1.patch\n3.patch\n"})
    assert "lists 3.patch, but" in fork.fails("add", folder)
    write(folder, {"series": "# 1.patch\n"})
    assert "series lists no patch" in fork.fails("add", folder)
    assert "has no .patch or .diff files" in fork.fails("add", fork.folder / "home")
    for wrong in [], ["x", "--installed", "."], ["x", "--with", "y"]:
        assert "Usage" in fork.run("add", *wrong, status=2).stderr
    assert snapshot(fork.patchset) == before


def saved(fork, text):
    write(fork.folder, {"change.patch": text})
    return fork.folder / "change.patch"


def test_a_refusal_suggests_excluding_what_does_not_ship(fork):
    elsewhere = {"tests/test_engine.py": "other\n", "docs/gone.md": "a\n", "docs/a.png": b"\0"}
    committed(fork, "Another release", elsewhere)
    change = dict.fromkeys(elsewhere, "ours\n") | engine_with(line_2="ours") | {"README.md": "Ours"}
    committed(fork, "Ours", change | {"vllm/tests/ships.py": "ships = 1\n"})
    diff = fork.git("diff", "HEAD~1", cwd=fork.source())

    assert "applies with --exclude 'docs/*' --exclude 'tests/*'." in fork.fails(
        "add", saved(fork, diff)
    )
    broken = diff.replace(" line_1 = 1", " line_1 = 0")
    assert "--exclude" not in fork.fails("add", saved(fork, broken))
    with_another = diff.replace("/tests/test_engine.py", "/flashinfer/decode.py")
    assert "another package, the rest applies with --exclude 'docs/*' --exclude 'flashinfer/*'" in (
        fork.fails("add", saved(fork, with_another))
    )
    assert "nothing to add" in fork.fails("add", saved(fork, diff), "--exclude", "*")
    globs = [f"--exclude={glob}" for glob in ("docs/*", "tests/**", "*.rst")]
    assert "'*.rst' matches no file" in fork.run("add", saved(fork, diff), *globs).stderr
    (patch,) = fork.report("status")["series"]["vllm"]
    assert patch["files"] == ["README.md", "vllm/engine.py", "vllm/tests/ships.py"]


@pytest.mark.parametrize("evidence", ["context", "blob ids", "line numbers"])
def test_the_release_that_a_patch_was_written_for_is_found(fork, evidence):
    differing = {"line_4": "older"} if evidence == "context" else {"line_30": "older"}
    header = "import os\n" if evidence == "line numbers" else ""

    def engine(**lines):
        return {"vllm/engine.py": header + engine_with(**differing, **lines)["vllm/engine.py"]}

    fork.release("0.8.0", engine())
    fork.release("0.9.0", engine(line_35="between") if evidence == "blob ids" else {})
    fork.release("1.1.0", engine_with(line_5="newer"))
    committed(fork, "Older", engine())
    mailbox = committed(fork, "One", engine(line_7="ours"))
    mailbox += committed(fork, "Two", engine(line_7="again"))
    if evidence != "blob ids":
        mailbox = re.sub(r"(?m)^index .*\n", "", mailbox)

    report = fork.report("add", saved(fork, mailbox), "--base", "auto")

    assert (report["from"]["version"], report["to"]["version"]) == ("0.8.0", "1.0.0")
    assert holds(fork, line_7="again")
    hopeless = saved(fork, mailbox.replace("line_8 = 8", "line_8 = 0"))
    assert "None of the releases" in fork.fails("add", hopeless, "--base", "auto")


@pytest.mark.parametrize("remote", ["folder", "URL"])
def test_a_branch_keeps_its_authors_and_messages(fork, remote):
    source = fork.source()
    fork.git("tag", "v1.0.0", cwd=source)
    committed(fork, "Upstream goes on, and is no release", engine_with(line_3="unreleased"))
    fork.git("checkout", "-q", "-b", "ours", cwd=source)
    lines = {"line_3": "unreleased", "line_5": "ours"}
    committed(fork, "[Fix] One\n\nWhy\n---\nMore", engine_with(**lines), "--author=Zoë <z@x.test>")
    fork.commit("Empty", {}, "--allow-empty", cwd=source)
    committed(fork, "Two", {"vllm/logo.bin": b"\0\xff", "vllm/cli.py": 0o755, "tests/t.py": ""})
    log = ("log", "--format=%an %ae %ai %B", "--invert-grep", "--grep=Empty", "-2")
    repository, before = source if remote == "folder" else source.as_uri(), snapshot(source)

    for span, cause in ("main..absent", "no tag, branch or commit absent"), ("ours..", "no commit"):
        assert cause in fork.fails("add", "--git", repository, span)
    fork.run("add", "--git", repository, "main..ours")

    assert holds(fork, line_5="ours")
    assert fork.git(*log) == fork.git(*log, cwd=source)
    assert (fork.work / "vllm/logo.bin").read_bytes() == b"\0\xff"
    assert snapshot(source) == before


def test_a_branch_with_merges_ends_with_the_same_files(fork):
    source = fork.source()
    fork.git("tag", "v1.0.0", cwd=source)
    fork.git("checkout", "-q", "-b", "side", cwd=source)
    committed(fork, "Far away", engine_with(line_30="side"))
    committed(fork, "Clash", engine_with(line_2="side", line_30="side"))
    fork.git("checkout", "-q", "main", cwd=source)
    committed(fork, "Main", engine_with(line_2="main"))
    fork.git("merge", "side", cwd=source, check=False)
    fork.commit("Merge", engine_with(line_2="both", line_30="side"), cwd=source)

    assert "Clash (Test)" in fork.run("add", "--git", source, "main").stderr

    assert subjects(fork) == ["Main", "Far away", "Keep what the branch's merges changed"]
    assert holds(fork, line_2="both", line_30="side")
    assert "not the top folder" in fork.fails("add", "--git", source / "vllm", "main")
    assert "Cannot fetch" in fork.fails("add", "--git", (source / "absent").as_uri(), "main")
