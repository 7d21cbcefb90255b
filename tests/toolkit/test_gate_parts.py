"""Less than a whole run: one that is interrupted, and one that is asked to be short."""

import signal

import pytest

from sandbox import write
from test_gate import OURS, PRELUDE

pytestmark = pytest.mark.slow


def test_an_interrupted_gate_goes_on_from_the_files_that_it_had_finished(gated):
    log, hold = gated.notes / "ran", gated.notes / "hold"
    body = f"""
    def test():
        with open("{log}", "a") as file:
            print(__name__[-1], "ours" if ours else "official", file=file)
        while ours and __name__.endswith("b") and os.path.exists("{hold}"):
            time.sleep(0.05)
        assert not (ours and __name__.endswith("a"))
    """
    gated.start_on({f"tests/test_{name}.py": PRELUDE + body for name in "ab"})
    gated.add_patch("ours", OURS)
    write(gated.root, {"tests/own/test_ours.py": "def test_own(): ...\n"})
    gated.settings(standing=["tests/test_a.py", "tests/test_b.py"], related=0, own=["tests/own"])
    hold.touch()
    with gated.start("gate") as running:
        lines = iter(running.stderr.readline, "")
        assert "  [2/3] tests/test_a.py: 1 failed\n" in lines
        running.send_signal(signal.SIGKILL)
    assert not list(gated.root.rglob("verdict.json"))
    write(gated.root, {"tests/own/test_ours.py": "def test_own(): assert False\n"})
    log.unlink()
    hold.unlink()

    verdict = gated.gate(status=1)

    assert set(log.read_text().splitlines()) == {"b ours"}
    assert verdict["counts"] == {"own": {"broken": 1}, "upstream": {"regressed": 1, "passed": 1}}
    # A verdict ends the run, so the next one tests our wheel anew.
    gated.gate(status=1)
    assert log.read_text().splitlines()[-2:] == ["a ours", "b ours"]


def test_a_short_run_leaves_related_files_and_long_tests_to_the_whole_gate(gated):
    gated.start_on({"tests/test_cli.py": "import vllm.cli\ndef test(): ...\n"})
    gated.add_patch("ours", {"vllm/cli.py": "def main(): ...\n"})
    gated.settings('[long]\n"tests/test_engine.py::test_line[2]" = "It is slow."\n')

    short = gated.gate("--short")

    assert (short["partial"], short["passed_on_both"]) == (["--short"], 2)
    assert short["excluded"] == {"tests/test_engine.py::test_line[2]": "It is slow."}
    gated.save()
    assert "needs the whole gate" in gated.fails("release", status=1)
    assert gated.gate()["passed_on_both"] == 4
