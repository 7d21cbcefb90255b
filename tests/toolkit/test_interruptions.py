import os
import resource
import signal
import subprocess
import sys

import pytest

from miniature import WHEEL_NAME
from sandbox import members, snapshot, write

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_build_that_is_stopped_leaves_nothing_and_the_next_one_works(cold, number):
    cold.index.faults[WHEEL_NAME] = ["stall"]
    with cold.start("build") as build:
        assert cold.index.stalled.wait(60)
        build.send_signal(number)
        stdout, stderr = build.communicate()
    assert stdout == ""
    assert not (cold.root / "dist").exists()
    if number != signal.SIGKILL:
        assert build.returncode == 128 + number
        assert stderr.endswith("Interrupted. Nothing is left half-written.\n")
        assert not list(cold.cache.rglob("*.whl*"))
    assert cold.build().exists()
    assert not list(cold.folder.rglob("*.partial"))


def test_two_builds_at_once(cold):
    cold.index.faults[WHEEL_NAME] = ["stall"]
    with cold.start("build") as first:
        assert cold.index.stalled.wait(60)
        with cold.start("build") as second:
            assert second.stderr.readline().startswith("Waiting for another vllm-fork")
            cold.index.resume.set()
            printed = {first.communicate()[0], second.communicate()[0]}
    assert (first.returncode, second.returncode) == (0, 0)
    (wheel,) = (cold.root / "dist").glob("*.whl")
    assert printed == {f"{wheel}\n"}
    assert snapshot(wheel.parent).keys() == {wheel.name, "constraints.txt"}
    assert members(wheel)["ours/__init__.py"] == b"feature = True\n"


def test_a_full_disk_keeps_the_earlier_wheel(fork):
    before = snapshot(fork.build().parent)
    write(fork.patchset, {"overlay/ours/large.bin": bytes(2**21)})

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    message = fork.fails("build", preexec_fn=limit_file_size)
    assert "File too large" in message
    assert str(fork.root / "dist") in message
    assert snapshot(fork.root / "dist") == before


# Dies, as if killed, just before its nth change to a file in the patchset.
KILLED_EXPORT = """
import os, sys
from vllm_fork.cli import main

steps, sys.argv[1:] = int(sys.argv[1]), ["export"]

def count(event, args):
    global steps
    if event in ("os.rename", "os.remove", "shutil.rmtree") and "/patchset/" in str(args[0]):
        if (steps := steps - 1) < 0:
            os._exit(9)

sys.addaudithook(count)
main()
"""


def test_an_export_killed_at_any_step_leaves_the_old_series_or_the_new(fork):
    from vllm_fork.patchset import pending

    fork.add_patch("dropped", {"vllm/dropped.py": "a = 1\n"})
    fork.run("edit")
    fork.git("reset", "--hard", "pin")
    fork.commit("Added", {"vllm/added.py": "b = 2\n"})
    old, outcomes = snapshot(fork.patchset), []
    for steps in range(20):
        command = [sys.executable, "-c", KILLED_EXPORT, str(steps)]
        status = subprocess.run(
            command, cwd=fork.root, env=fork.env, capture_output=True
        ).returncode
        if status == 0:
            break
        assert status == 9
        fork.run("status") if steps == 2 else pending.recover(fork.patchset)
        outcomes.append(snapshot(fork.patchset))
        write(fork.patchset, dict.fromkeys(outcomes[-1].keys() - old.keys()) | old)
    new = snapshot(fork.patchset)
    assert sorted(os.listdir(fork.patchset / "vllm")) == ["added.patch", "series"]
    assert outcomes[0] == old
    assert outcomes[-1] == new
    assert all(outcome in (old, new) for outcome in outcomes)
