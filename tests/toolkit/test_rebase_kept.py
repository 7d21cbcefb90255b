"""Resolutions that are kept in the patchset."""

import codecs
import json
import shutil

import pytest

import miniature
from old_files import STORED
from sandbox import engine_with, snapshot, write
from vllm_fork.git import Entry
from vllm_fork.rebase.resolutions import Obstacle, Resolutions

BOTH = engine_with(line_30="both")
TWINS = "def f():\n    a()\n    b()\n    c()\n\n\ndef g():\n    x()\n"


def resolve(fork, files):
    write(fork.work, files)
    fork.git("add", *files)


@pytest.fixture
def stopped(fork):
    fork.add_patch("clash", engine_with(line_30="ours") | {"vllm/logo.bin": b"\0ours"})
    fork.release("1.1.0", engine_with(line_30="theirs"))
    fork.before = snapshot(fork.patchset)
    fork.run("rebase", status=1)
    return fork


@pytest.mark.slow
def test_another_clone_replays_what_an_abandoned_rebase_kept(stopped):
    resolve(stopped, BOTH)
    stopped.run("rebase", "--abort", "--keep-resolutions")

    (name,) = snapshot(stopped.patchset).keys() - stopped.before.keys()
    stored = json.loads((stopped.patchset / name).read_text())
    assert (stored["format"], stored["patch"]) == (2, "clash.patch")
    assert "+line_30 = 'both'" in stored["diff"]
    assert not any("line_10" in line for line in stored["diff"])
    stopped.commit("Keep it", {}, cwd=stopped.root)
    clone = stopped.folder / "clone"
    stopped.git("clone", "-q", stopped.root, clone, cwd=stopped.folder)
    shutil.rmtree(stopped.cache)
    stopped.release("1.2.0", engine_with(line_30="theirs, but changed again"))
    stopped.release("1.3.0", engine_with(line_28="later", line_30="theirs"))

    changed_again = stopped.outcomes("rebase", "--check", "--to", "1.2.0", cwd=clone, status=1)
    assert changed_again == {"clash": "conflict"}
    assert stopped.outcomes("rebase", cwd=clone) == {"clash": "remembered"}
    stopped.run("edit", cwd=clone)
    result = snapshot(clone / "work/vllm/vllm")
    assert result["engine.py"].decode() == engine_with(line_28="later", line_30="both").popitem()[1]
    assert result["logo.bin"] == b"\0ours"


@pytest.mark.slow
def test_a_staged_resolution_that_is_broken_is_neither_kept_nor_lost(stopped):
    broken = {"vllm/engine.py": miniature.ENGINE + "oops = (\n"}
    resolve(stopped, broken)
    assert "does not pass" in stopped.fails("rebase", "--abort", "--keep-resolutions", status=1)
    assert snapshot(stopped.patchset) == stopped.before
    assert (stopped.work / "vllm/engine.py").read_text() == broken["vllm/engine.py"]


@pytest.mark.slow
def test_what_d80f3b6_remembered_can_be_kept_and_leaves_the_wheel_as_it_is(old):
    local = old.root / ".git/vllm-fork/resolutions"
    shutil.copytree(STORED / "resolutions", local)
    wheel = old.build().name
    old.run("rebase", "--check", "--keep-resolutions")
    shutil.rmtree(local)
    assert old.build().name == wheel
    assert list(old.outcomes("rebase").values()) == ["remembered"] * 3
    assert old.patched("vllm/logo.bin") == b"\0both"


@pytest.fixture
def replay(bench, tmp_path):
    """Keep a change to `f`, and replay it on another text."""
    trees = (bench.tree({"m.py": text}) for text in (TWINS, TWINS.replace("b()", "ours()")))
    store = Resolutions(bench.index, tmp_path, None)
    ((name, content),) = store.to_commit(Obstacle([]).key, "a.patch", "pkg 1", *trees).items()

    def run(text, save=lambda content: content):
        write(tmp_path, {name: save(content)})
        tree = store.replay(Obstacle([]), bench.tree({"m.py": text}))
        return tree and bench.files(tree)["m.py"]

    return run


def test_a_hunk_must_fit_once_and_in_the_same_function(replay):
    assert replay("import os\n" + TWINS) == "import os\n" + TWINS.replace("b()", "ours()")
    assert replay(TWINS.replace("x()", "a()\n    b()\n    c()")) is None
    assert replay(TWINS.replace("def f", "def h")) is None


def test_a_hunk_among_lines_that_repeat_gets_enough_context(bench, tmp_path):
    before = b"a\r\nb\r\n" * 9 + b"\xff"
    after = before.replace(b"b", b"c", 5).replace(b"c", b"b", 4)
    trees = [bench.tree({"m.txt": text}) for text in (before, after)]
    trees[1] = bench.index.put(trees[1], {"new": Entry("100755", bench.repository.store(b"x"))})
    store = Resolutions(bench.index, tmp_path, None)
    write(tmp_path, store.to_commit(Obstacle([]).key, "a.patch", "pkg 1", *trees))
    assert store.replay(Obstacle([]), trees[0]) == trees[1]


@pytest.mark.parametrize(
    "save",
    [
        lambda raw: raw.replace(b"\n", b"\r\n"),
        lambda raw: codecs.BOM_UTF8 + raw.rstrip(),
        lambda raw: raw.decode().encode("utf-16"),
    ],
)
def test_it_is_read_however_it_was_saved(replay, save):
    assert "ours()" in replay(TWINS, save)


@pytest.mark.parametrize(
    ("old", "new"), [(b'"format": 2', b'"format": 3'), (b"}", b""), (b"b/m.py", b"b/../m.py")]
)
def test_one_that_is_damaged_or_newer_is_named_and_not_used(replay, capsys, old, new):
    assert replay(TWINS, lambda raw: raw.replace(old, new)) is None
    assert "a-" in capsys.readouterr().err
