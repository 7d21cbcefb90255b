"""What a stop keeps: a person's edits, and the results that need not be worked out again."""

import re

import pytest

from sandbox import engine_with, snapshot, write
from vllm_fork.checks import ranking
from vllm_fork.checks.finding import Finding

WORK = engine_with(line_30="an hour of work")
OPS = "def top(k):\n    return {}\n"


@pytest.fixture
def stopped(fork):
    fork.add_patch("clash", engine_with(line_30="ours") | {"vllm/logo.bin": b"\0ours"})
    fork.release("1.1.0", engine_with(line_30="theirs") | {"vllm/logo.bin": "\0theirs"})
    fork.run("rebase", status=1)
    return fork


def copies(fork, result):
    names = re.findall(r"A copy of your edits is in (\S+)\.\n", result.stderr)
    return "".join((fork.root / name).read_text() for name in names)


@pytest.mark.slow
def test_half_a_resolution_is_not_taken_for_none_and_is_copied_when_it_goes(stopped):
    write(stopped.work, WORK)
    stopped.git("add", *WORK)
    write(stopped.work, {"vllm/notes.txt": "not even added\n"})
    assert "still in conflict" in stopped.fails("rebase", "--abort", "--keep-resolutions", status=1)

    saved = copies(stopped, stopped.run("rebase", "--abort"))

    assert "+line_30 = 'an hour of work'" in saved
    assert "+not even added" in saved


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["--skip", pytest.param("--park", marks=pytest.mark.long)])
def test_a_resolution_that_failed_its_checks_is_copied_too(stopped, ending):
    write(stopped.work, {"vllm/engine.py": WORK["vllm/engine.py"] + "oops = (\n"})
    stopped.git("add", "--update")
    assert not copies(stopped, stopped.run("rebase", "--continue", status=1))
    assert "an hour of work" in copies(stopped, stopped.run("rebase", ending))


@pytest.mark.slow
def test_an_untouched_stop_leaves_no_copy(stopped):
    assert not copies(stopped, stopped.run("rebase", "--abort", "--keep-resolutions"))
    assert not (stopped.root / ".git/vllm-fork/discarded").exists()


@pytest.mark.slow
def test_a_resolution_that_breaks_what_was_checked_before_is_found(fork):
    fork.add_patch("clash", engine_with(line_30="ours") | {"vllm/ops.py": OPS.format(1)})
    fork.add_patch("caller", {"vllm/caller.py": "from vllm.ops import top\n\ntop(1)\n"})
    write(fork.patchset, {"overlay/ours/use.py": "from vllm.ops import top\n\ntop(2)\n"})
    fork.release("1.1.0", engine_with(line_30="theirs"))
    fork.run("rebase", status=1)
    write(fork.work, WORK | {"vllm/ops.py": OPS.format(1).replace("k", "k, p")})
    fork.git("add", "--update")

    assert fork.outcomes("rebase", "--continue", status=1) == {
        "clash": "manual",
        "caller": "failed",
    }
    write(fork.work, {"vllm/caller.py": "from vllm.ops import top\n\ntop(1, 2)\n"})
    fork.git("add", "--update")
    (problem,) = fork.report("rebase", "--continue", status=1)["overlay"]["problems"]
    assert (problem["kind"], problem["path"]) == ("signature", "patchset/overlay/ours/use.py")
    write(fork.patchset, {"overlay/ours/use.py": None})
    fork.run("rebase", "--continue", "--keep-resolutions")
    assert len(snapshot(fork.patchset / "resolutions")) == 2


@pytest.mark.slow
def test_what_waited_for_a_conflict_is_judged_once_it_is_resolved(fork):
    offering = {"vllm/engine.py": engine_with(line_30="ours")["vllm/engine.py"] + "extra = 1\n"}
    fork.add_patch("clash", offering)
    write(fork.patchset, {"overlay/ours/use.py": "import vllm.engine\n\nvllm.engine.extra\n"})
    fork.release("1.1.0", engine_with(line_30="theirs"))
    fork.run("rebase", status=1)
    write(fork.work, WORK)
    fork.git("add", "--update")
    (problem,) = fork.report("rebase", "--continue", status=1)["overlay"]["problems"]
    assert "extra" in problem["detail"]


def test_warnings_are_ranked_with_those_about_tests_last():
    places = [("undefined", "tests/a.py"), ("renamed", "vllm/a.py"), ("signature", "vllm/b.py")]
    warnings = [Finding(kind, path, "") for kind, path in places]
    assert ranking.ranked(warnings) == warnings[::-1]
