"""The line with which a stop opens."""

import shlex

import pytest

from sandbox import engine_with, write
from scenarios import versions
from vllm_fork.checks import upstreamed
from vllm_fork.rebase.report import diagnosis

GAP = "".join(f"\n *|gap_{n} = {n}" for n in range(9))

CAUSES = {
    "Upstream rewrote `A.f` in pkg/module.py: "
    "it removed 1 line and added 2 where the patch edits that file.": (
        "rewritten",
        "*|class A:\n *|  def f(a):\n b|    a.run(1)\n o|    a.run(2)"
        "\n u|    with a:\n u|      a.start()",
    ),
    "Upstream deleted `f` from pkg/module.py, and no import or caller leads to a successor.": (
        "deleted",
        GAP + "\n bo|def f(a):\n o|    a.hook()\n bo|    return a",
    ),
    "Upstream seems to have adopted this: it now has `limit_tokens`.": (
        "adopted",
        "*|def f(a):\n b|    return a\n o|    return limit_tokens(a)"
        "\n u|    return limit_tokens(a, 1)",
    ),
    "Upstream has put something of its own at pkg/new.py.": (
        "rewritten",
        "*|a = 1\n == pkg/new.py\n u|import a\n o|import b",
    ),
    "Upstream rewrote pkg/old.py, which the patch deletes or renames.": (
        "rewritten",
        "*|a = 1\n == pkg/old.py\n b|b = 1\n u|b = 2",
    ),
    "It merges, but is broken in pkg/module.py: the name `g` is there 2 times.": (
        "broken",
        "u|def g(): ..." + GAP + "\n o|def g(): return 1",
    ),
}


@pytest.mark.parametrize("sentence", CAUSES)
def test_the_cause_and_its_evidence(bench, sentence):
    cause, text = CAUSES[sentence]
    base, upstream, ours, _ = versions(text)
    pick, target = bench.carry(base, upstream, ours), bench.pin(upstream)
    original = pick.original
    warnings = upstreamed.compare(bench.repository, original.files, original.base, target.commit)
    found = diagnosis.diagnose(pick, warnings, [pick], target)
    assert (found.cause, found.sentence) == (cause, sentence)


@pytest.mark.slow
def test_every_stop_opens_with_its_line_and_the_commands_in_it_work(fork):
    old = "LIMIT = 1\n\n\ndef moved(): ...\n\n\ndef copied(): ...\n\n\ndef lost():\n    return 1\n"
    user = "from vllm.{} import moved\n"
    fork.release("1.0.1", {"vllm/old.py": old, "vllm/user.py": user.format("old")})
    fork.run("rebase")
    fork.run("edit")
    fork.commit("Deleted", {"vllm/old.py": old.replace("return 1", "return 2")})
    fork.commit("First", engine_with(line_30="ours") | {"vllm/cli.py": "main = 1\n"})
    fork.run("export")
    new = {"vllm/a.py": "def moved(): pass\n", "vllm/b.py": "def copied(): pass\n"}
    fork.release("1.1.0", new | {"vllm/user.py": user.format("a")} | engine_with(line_30="new"))

    deleted, first = fork.report("rebase", "--check", status=1)["patches"]

    assert deleted["stop"]["detail"] == "Upstream deleted vllm/old.py: `lost` is gone."
    assert deleted["conflicts"][0]["names"] == [
        {"name": "lost", "paths": [], "sure": False},
        {"name": "LIMIT", "paths": [], "sure": False},
        {"name": "moved", "paths": ["vllm/a.py"], "sure": True},
        {"name": "copied", "paths": ["vllm/b.py"], "sure": False},
    ]
    assert first["stop"]["cause"] == "rewritten"
    rebase, drop = (shlex.split(each)[1:] for each in deleted["stop"]["next"].split("`")[1::2])
    lines = fork.run(*rebase, status=1).stdout.splitlines()
    assert lines[3].startswith("    why:      Upstream deleted vllm/old.py")
    assert "`vllm-fork rebase --skip`" in lines[3]
    assert "`lost`, `LIMIT` are gone; `moved` moved to vllm/a.py; `copied` may have" in lines[5]
    fork.run("rebase", "--abort")
    fork.run(*drop)
    assert not (fork.patchset / "vllm/deleted.patch").exists()


@pytest.mark.slow
def test_a_stop_that_only_an_earlier_conflict_causes_says_so(fork):
    fork.add_patch("first", engine_with(line_2="one", line_30="ours"))
    fork.add_patch("second", engine_with(line_2="two", line_30="ours"))
    fork.release("1.1.0", engine_with(line_30="theirs"))
    _, second = fork.report("rebase", "--check", status=1)["patches"]
    assert second["stop"]["detail"] == "It builds on first.patch, which is in conflict."


@pytest.mark.slow
def test_the_overlay_stops_a_rebase_that_shifts_what_it_passes_by_position(fork):
    fork.release("1.0.1", {"vllm/ops.py": "def top(x, k=0): ...\n"})
    fork.run("rebase")
    write(fork.patchset, {"overlay/ours/use.py": "from vllm import ops\n\nops.top(1, 5)\n"})
    fork.release("1.1.0", {"vllm/ops.py": "def top(x, p=0, k=0): ...\n"})
    (problem,) = fork.report("rebase", "--check", status=1)["overlay"]["problems"]
    assert (problem["kind"], problem["path"]) == ("position", "patchset/overlay/ours/use.py")
    assert problem["detail"] == "`5` stood for `k` by its position, and now for `p` (line 3)"
