import hashlib
import resource
import signal
import time
import uuid
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from sandbox import engine_with, write

pytestmark = pytest.mark.slow

OURS = engine_with(line_9="ours")
PRELUDE = """
    import os, pathlib, socket, subprocess, sys, time
    import pytest
    from vllm import engine

    ours = engine.line_9 == "ours"
"""


def with_tests(gated, body, **settings):
    gated.start_on({"tests/test_more.py": PRELUDE + body})
    gated.add_patch("ours", OURS)
    gated.settings(standing=["tests/test_*.py"], **settings)


def is_running(marker):
    def command_line(folder):
        try:
            return (folder / "cmdline").read_bytes()
        except OSError:
            return b""

    return any(marker.encode() in command_line(folder) for folder in Path("/proc").glob("[0-9]*"))


def test_a_pass_is_bound_to_the_wheel_and_the_official_results_are_kept(gated):
    gated.start_on()
    gated.add_patch("ours", OURS | {"vllm/cli.py": "def main(): ...\n"})
    write(gated.root, {"tests/own/test_ours.py": "import ours\ndef test(): assert ours.feature\n"})
    gated.settings(minimum=3, own=["tests/own"])

    first = gated.run("gate")

    (wheel,) = (gated.root / "dist").glob("*.whl")
    folder, again = Path(first.stdout.strip()), gated.run("gate", wheel)
    assert "on the official wheel" in first.stderr
    assert "on the official wheel" not in again.stderr
    assert "on the official wheel" in gated.run("gate", "--afresh").stderr
    verdict = gated.gate()
    assert verdict["wheel"]["sha256"] == hashlib.sha256(wheel.read_bytes()).hexdigest()
    assert verdict["hardware"]["gpus"] == ["Stand-in"]
    assert verdict["counts"] == {"own": {"passed": 1}, "upstream": {"passed": 3}}
    assert verdict["unreached"] == ["vllm/cli.py"]
    summary = (folder / "summary.md").read_text()
    assert "The gate passed on Stand-in" in summary
    assert "| vllm/cli.py |" in summary
    suites = ElementTree.parse(folder / "junit.xml").getroot()
    assert {s.get("name"): s.get("tests") for s in suites} == {
        "own": "1",
        "upstream": "3",
        "gate": "1",
    }

    gated.settings(minimum=4)
    assert "3 upstream tests passed on both wheels" in gated.gate(status=1)["objections"][0]


@pytest.mark.parametrize(
    "flags", [(), pytest.param(("--quick",), marks=pytest.mark.long)], ids=["whole", "quick"]
)
def test_every_way_of_not_passing_is_compared(gated, flags):
    body = """
    @pytest.fixture
    def server():
        assert not ours, "it died"

    def test_fails(): assert not ours, "\\x1b[2J <b>"
    def test_errors(server): ...
    def test_skips(): ours and pytest.skip()
    def test_expects_to_fail(): ours and pytest.xfail()
    def test_crashes(): ours and os.abort()
    def test_exits(): ours and os._exit(0)
    def test_after_those(): ...
    def test_always_fails(): assert False
    def test_changes_folder(monkeypatch): monkeypatch.chdir('/') or pytest.fail('there')
    def test_is_fixed(): assert ours
    if not ours:
        def test_vanishes(): ...
    """
    with_tests(gated, body)
    verdict = gated.gate(*flags, status=1)
    fixed = {} if flags else {"test_is_fixed": ("newly_passing", "passed")}
    assert {name: (t["standing"], t["ours"]) for name, t in verdict["by_name"].items()} == {
        "test_fails": ("regressed", "failed"),
        "test_errors": ("regressed", "error"),
        "test_skips": ("regressed", "skipped"),
        "test_expects_to_fail": ("regressed", "skipped"),
        "test_crashes": ("regressed", "crashed"),
        "test_exits": ("regressed", "crashed"),
        "test_vanishes": ("regressed", "vanished"),
        "test_always_fails": ("fails_on_both", "failed"),
        "test_changes_folder": ("fails_on_both", "failed"),
        **fixed,
    }
    assert all(test["test"].startswith("tests/test_more.py::") for test in verdict["tests"])
    (folder,) = (gated.root / "dist/gate").iterdir()
    junit = ElementTree.parse(folder / "junit.xml")
    assert len(junit.findall(".//failure") + junit.findall(".//error")) == 7 + 1
    summary = (folder / "summary.md").read_text()
    assert "test_always_fails" in summary
    assert not any(live in summary for live in ("\x1b", "<b>"))


def test_a_quick_run_gives_the_official_wheel_only_what_did_not_pass_on_ours(gated):
    body = f"""
    @pytest.mark.parametrize("name", ["good", "bad"])
    def test(name):
        with open("{gated.notes}/ran", "a") as file:
            print(name, "ours" if ours else "official", file=file)
        assert name == "good"
    """
    with_tests(gated, body, minimum=4, own=["tests/own"])
    write(gated.root, {"tests/own/test_ours.py": "def test_own(): assert False\n"})

    verdict = gated.gate("--quick", "--no-own")

    assert (gated.notes / "ran").read_text() == "good ours\nbad ours\nbad official\n"
    assert verdict["partial"] == ["--quick", "--no-own"]
    assert verdict["counts"] == {"upstream": {"passed_on_ours": 4, "fails_on_both": 1}}
    assert verdict["passed_on_both"] == 0
    (summary,) = gated.root.glob("dist/gate/*-partial/summary.md")
    assert "This was a partial run (--quick --no-own)" in summary.read_text()

    # What the quick run saw is no baseline, but a whole run's results spare it the official wheel.
    assert gated.gate("--no-own")["passed_on_both"] == 4
    gated.settings(standing=["tests/test_*.py"], minimum=5)
    again = gated.run("gate", "--quick", status=1).stderr
    assert "on the official wheel" not in again
    assert "4 upstream tests passed on our wheel, of 5 needed" in again


def test_jobs_is_how_many_files_run_at_once(gated):
    meet = """
    def test_meets_the_other():
        folder = pathlib.Path("%s")
        (folder / f"{ours}-{__name__}").touch()
        while len(list(folder.glob(f"{ours}-*"))) < 2:
            time.sleep(0.05)
    """
    gated.start_on({f"tests/test_{name}.py": PRELUDE + meet % gated.notes for name in "ab"})
    gated.add_patch("ours", OURS)
    gated.settings(standing=["tests/test_a.py", "tests/test_b.py"], related=0, timeout=60)
    assert gated.gate("--jobs", 2)["passed_on_both"] == 2


def test_the_forks_own_tests_have_retries_of_their_own(gated):
    fails_once = f"""def test_races():
    with open("{gated.notes}/tries", "a") as file:
        assert file.write("x") and file.tell() > 1
"""
    gated.start_on()
    write(gated.root, {"tests/own/test_ours.py": fails_once + "def test_holds(): ...\n"})
    gated.settings(own=["tests/own"], retries=2, own_retries=0)
    assert gated.gate(status=1)["standings"] == {"test_races": "broken"}
    assert (gated.notes / "tries").read_text() == "x"

    (gated.notes / "tries").unlink()
    gated.settings(own=["tests/own"], retries=2)
    assert gated.gate()["standings"] == {"test_races": "flaky"}


def test_run_and_the_gate_share_one_installation_unless_it_was_edited(gated):
    gated.start_on()
    gated.add_patch("ours", OURS)
    where = ("run", "sh", "-c", "echo $VIRTUAL_ENV")
    environment = gated.run(*where).stdout
    with gated.start("run", "sh", "-c", "echo ready; exec sleep 99") as running:
        try:
            assert running.stdout.readline() == "ready\n"
            prepared = gated.run("gate", "--prepare")
        finally:
            running.terminate()
    assert prepared.stdout == environment
    assert not any(word in prepared.stderr for word in ("Swapping", "Installing"))

    gated.gate()  # With the official results cached, the next gate has no other reason to swap.
    (engine,) = Path(environment.strip()).rglob("vllm/engine.py")
    engine.unlink()  # It may be a link into uv's cache.
    engine.write_text("line_1 = 'edited while debugging'\n")
    assert gated.gate()["passed_on_both"] == 3

    after = gated.run(*where)
    assert after.stdout == environment
    assert "Swapping" not in after.stderr
    assert gated.run(*where).stderr == ""


def test_a_flaky_test_is_retried_a_bounded_number_of_times_and_named(gated):
    body = f"""
    @pytest.mark.parametrize("failures", [2, 3])
    def test_flaky(failures):
        if ours:
            with open("{gated.notes}/tries-" + str(failures), "a") as file:
                assert file.write("x") and file.tell() > failures
    """
    with_tests(gated, body, retries=2)
    verdict = gated.gate(status=1)
    assert verdict["standings"] == {"test_flaky[2]": "flaky", "test_flaky[3]": "regressed"}
    assert (gated.notes / "tries-3").read_text() == "xxx"


def test_an_intended_difference_needs_a_reason_and_must_not_be_stale(gated):
    gated.start_on()
    gated.add_patch("ours", engine_with(line_2="ours"))
    entry = '[differences]\n"tests/test_engine.py::test_line[2]" = '
    gated.settings(entry + '" "')
    assert "must be a reason" in gated.fails("gate")
    gated.settings(entry + '"We changed it."')
    assert gated.gate()["by_name"]["test_line[2]"]["message"] == "We changed it."
    gated.run("drop", "ours")
    assert "does not differ" in gated.gate(status=1)["objections"][0]


def test_a_patch_brings_tests_but_cannot_weaken_upstreams(gated):
    gated.start_on({"tests/test_cli.py": "from vllm.cli import main\ndef test_main(): main()\n"})
    weakened = {
        "tests/test_engine.py": "def test_line(): ...\n",
        "tests/test_new.py": "from vllm import new\ndef test_good(): 1\ndef test_bad(): new.b\n",
        "vllm/new.py": "",
        "vllm/cli.py": "def main(): raise OSError\n",
    }
    gated.add_patch("ours", engine_with(line_2="ours") | weakened)
    assert "tests/test_cli.py\tbears on vllm/cli.py" in gated.run("gate", "--list").stdout
    verdict = gated.gate(status=1)
    assert verdict["standings"] == {
        "test_line[2]": "regressed",
        "test_main": "regressed",
        "test_good": "newly_passing",
        "test_bad": "broken",
    }


def test_a_hang_or_a_dead_server_is_never_a_pass_and_nothing_is_left_running(gated):
    marker = uuid.uuid4().hex
    body = f"""
    def test_hangs():
        command = [sys.executable, "-c", "import time; time.sleep(99)", "{marker}"]
        subprocess.Popen(command, start_new_session=True).wait()

    def test_sees_only_loopback():
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).close()
        assert "GH_TOKEN" not in os.environ
    """
    dead = "import pytest\n@pytest.fixture\ndef server(): raise OSError\ndef test(server): ...\n"
    gated.start_on({"tests/test_more.py": PRELUDE + body, "tests/test_live.py": dead})
    gated.settings(standing=["tests/test_more.py", "tests/test_live.py"], timeout=12)
    gated.env["GH_TOKEN"] = "secret"

    verdict = gated.gate(status=1)

    assert verdict["standings"] == {"test_hangs": "broken", "test": "fails_on_both"}
    assert verdict["by_name"]["test_hangs"]["ours"] == "hung"
    assert verdict["passed_on_both"] == 1
    assert "No test of tests/test_live.py passed" in verdict["objections"][1]
    assert not is_running(marker)

    gated.settings(standing=["tests/test_more.py"])
    for number in (signal.SIGINT, signal.SIGKILL):
        with gated.start("gate") as running:
            while not is_running(marker):
                assert running.poll() is None
                time.sleep(0.05)
            running.send_signal(number)
            running.communicate(timeout=30)
        deadline = time.monotonic() + 30
        while is_running(marker):
            assert time.monotonic() < deadline
        assert not list(gated.root.rglob("verdict.json"))


def test_a_full_disk_gives_no_verdict(gated):
    with_tests(gated, "\n    def test_writes(): open('/dev/full', 'wb', 0).write(b'x')\n")
    assert "The disk is full" in gated.fails("gate")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    gated.fails("gate", preexec_fn=limit_file_size)
    assert not list(gated.root.rglob("verdict.json"))


def test_the_file_that_is_given_is_what_is_tested(gated):
    gated.start_on()
    wheel = gated.build()
    gated.gate()
    altered = gated.folder / wheel.name
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(altered, "w") as target:
        for member in source.infolist():
            target.writestr(member, source.read(member).replace(b"line_1 = 1", b"line_1 = 0"))
    assert gated.gate(altered, status=1)["standings"] == {"test_line[1]": "regressed"}
    assert (
        gated.run("run", "python", "-c", "from vllm.engine import *; print(line_1)").stdout == "1\n"
    )

    gated.add_patch("later", OURS)
    assert "not built from the patchset as it is now" in gated.fails("gate", wheel)
    assert "is not a wheel" in gated.fails("gate", gated.patchset / "fork.toml")
    gated.settings(standing=["tests/moved"], retrys=1)
    assert "did you mean `retries`" in gated.fails("gate")
    gated.settings(standing=["tests/moved"])
    assert "tests/moved" in gated.fails("gate")
