"""Nothing gets into the patchset or the wheel that Python cannot compile."""

import pytest

import miniature
from sandbox import members, snapshot, write
from vllm_fork.pysource.compiling import find_error

NEWER = b'greeting = t"hello"\n'  # From Python 3.14 on.
BROKEN = {"vllm/engine.py": miniature.ENGINE.replace("line_10 = 10", "line_10 = (")}


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (b"a = 1\nb = (\nc = 3\n", 2),
        (b"\nf(a=1, a=2)\n", 2),
        (b"\n\nreturn\n", 3),
        (b"if a:\n\tb\n        c\n", 3),
        (b"a = 1\n\0", 2),
        (b"a = 1\nb = '\xe9'\n", 2),
        (b"z = 1" + b"+1" * 100_000, 1),
        (NEWER + b"return\n", 2),
        (NEWER + b"a = = 1\n", 2),
    ],
    ids=range(9),
)
def test_an_error_has_its_line(source, line):
    assert find_error(source).line == line


@pytest.mark.parametrize(
    "source", [b"", b"\xef\xbb\xbfa = 1\r\n", b"# coding: latin-1\na = '\xe9'", b"a = '\\d' is 1"]
)
def test_source_as_people_save_it(source):
    assert find_error(source) is None


def test_the_wheels_pythons_decide_and_not_ours():
    assert find_error(NEWER, [13, 14]) is None
    assert find_error(NEWER, [12, 13]).line == 1
    ours_compiles = b"try: ...\nexcept* OSError: ...\n"
    assert find_error(ours_compiles, [10, 11]) is None
    assert find_error(ours_compiles, [9, 10]).line == 2


def as_patch(fork, *changes):
    for files in changes:
        fork.commit("Change it", files, cwd=fork.source())
    mailbox = fork.git("format-patch", f"-{len(changes)}", "--stdout", cwd=fork.source())
    write(fork.folder, {"change.patch": mailbox})
    return fork.folder / "change.patch"


def start_on(fork, files):
    fork.release("1.1.0", files)
    fork.commit("Release", files, cwd=fork.source())
    fork.run("rebase")


@pytest.mark.slow
def test_add_refuses_and_changes_nothing(fork):
    fork.add_patch("first", {"vllm/first.py": "first = 1\n"})
    before, patch = snapshot(fork.patchset), as_patch(fork, BROKEN)
    assert "vllm/engine.py, line 10 (in change.patch): '(' was never" in fork.fails("add", patch)
    assert snapshot(fork.patchset) == before
    assert fork.report("status")["rebase"] is None

    fork.run("add", patch, "--no-verify")
    assert "vllm/engine.py, line 10 (in change.patch)" in fork.fails("build")
    assert not (fork.root / "dist").exists()
    fork.run("add", as_patch(fork, {"vllm/engine.py": miniature.ENGINE + "mended = 1\n"}))
    fork.build()


@pytest.mark.slow
def test_export_refuses_and_keeps_the_commits(fork):
    fork.run("edit")
    fork.commit("Break it", BROKEN)
    before, head = snapshot(fork.patchset), fork.git("rev-parse", "HEAD")
    for flags in (), ("--force",):
        assert "vllm/engine.py, line 10 (in work/vllm)" in fork.fails("export", *flags)
    assert (snapshot(fork.patchset), fork.git("rev-parse", "HEAD")) == (before, head)
    assert "commits that are not exported" in fork.run("status").stdout

    fork.commit("Mend it", {"vllm/engine.py": miniature.ENGINE + "mended = 1\n"})
    assert "added patchset/vllm/mend-it.patch" in fork.run("export").stdout


@pytest.mark.slow
def test_build_checks_the_overlay_and_every_series_each_time(fork):
    good = fork.build()
    write(fork.patchset, {"overlay/ours/__init__.py": "a = 1\nreturn\n", "overlay/ours/a.txt": "("})
    fork.add_patch("bad", {"gemlite/__init__.py": "kernel = (\n"}, series="gemlite")
    for _ in range(2):
        _, overlay, patched, _ = fork.fails("build").splitlines()
        assert overlay.startswith("  patchset/overlay/ours/__init__.py, line 2 (in the overlay)")
        assert patched.startswith("  gemlite/__init__.py, line 1 (in bad.patch)")
    assert good.exists()


@pytest.mark.slow
def test_what_did_not_compile_upstream_is_no_reason_to_refuse(fork):
    template = "{{ header }} = (\n" + miniature.ENGINE
    start_on(fork, {"vllm/template.py": template, "vllm/moving.py": f"# Moves.\n{template}"})
    fork.run("add", as_patch(fork, {"vllm/template.py": template + "ours = 1\n"}))
    fork.run("edit")
    fork.commit("Move it", {"vllm/moving.py": None, "vllm/moved.py": f"# Moved.\n{template}"})
    fork.run("export")
    assert "vllm/moved.py" in members(fork.build())


@pytest.mark.slow
def test_the_pythons_are_those_that_upstream_names(fork):
    project = miniature.PYPROJECT.replace('"vllm"\n', '"vllm"\nrequires-python = ">=3.11,<3.14"\n')
    start_on(fork, {"pyproject.toml": project, "vllm/alias.py": "type A = int\n"})
    fork.add_patch("ours", {"vllm/alias.py": "type A = str\n", "vllm/new.py": "type B = int\n"})
    (warning,) = (line for line in fork.run("build").stderr.splitlines() if "3.11" in line)
    assert "also for Python 3.11, which rejects vllm/new.py, line 1" in warning

    fork.add_patch("more", {"vllm/alias.py": b"type A = str\n" + NEWER})
    assert "vllm/alias.py, line 2 (in ours.patch, more.patch)" in fork.fails("build")
