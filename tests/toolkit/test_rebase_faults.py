"""Commands killed at one step after another. `--long` leaves out no step."""

import itertools
import shutil
import subprocess
import sys

import pytest

from sandbox import engine_with, snapshot, write
from vllm_fork.patchset import pending

pytestmark = pytest.mark.slow

# Once it has begun to write, it dies just before its nth subprocess or change to a file.
KILLED = """
import os, sys
from vllm_fork.cli import main

steps, writing = int(sys.argv.pop(1)), False

def count(event, args):
    global steps, writing
    if event in ("os.rename", "os.remove", "os.mkdir", "shutil.rmtree", "subprocess.Popen"):
        writing = writing or (event != "subprocess.Popen" and os.getcwd() in str(args[0]))
        if writing and (steps := steps - 1) < 0:
            os._exit(9)

sys.addaudithook(count)
main()
"""


def landing(fork):
    fork.release("1.1.0", engine_with(line_3="theirs"))
    return ["rebase", "--to", "1.1.0"], 0


def stopping(fork):
    fork.release("1.1.0", engine_with(line_2="theirs"))
    return ["rebase", "--to", "1.1.0"], 1


def continuing(fork):
    fork.run(*stopping(fork)[0], status=1)
    write(fork.work, engine_with(line_2="both"))
    fork.git("add", "-u")
    return ["rebase", "--continue"], 0


def aborting(fork):
    continuing(fork)
    return ["rebase", "--abort"], 0


def adding(fork):
    fork.commit("More", {"vllm/more.py": "more = 1\n"}, cwd=fork.source())
    fork.git("format-patch", "-1", f"--output={fork.folder}/more.patch", cwd=fork.source())
    return ["add", str(fork.folder / "more.patch")], 0


def dropping(fork):
    return ["drop", "ours"], 0


def state(fork):
    """Everything that must agree with the patchset."""
    return (
        snapshot(fork.patchset),
        fork.git("ls-files", "-s", "upstream", cwd=fork.root),
        *(
            fork.git(*query, cwd=folder)
            for folder in (fork.work, fork.root / "upstream")
            for query in (("status", "--porcelain"), ("rev-parse", "HEAD"))
        ),
        (fork.root / ".git/vllm-fork/rebase.json").exists(),
    )


OTHERS = (stopping, continuing, aborting, adding, dropping)


@pytest.mark.parametrize(
    "prepare", [landing, *(pytest.param(other, marks=pytest.mark.long) for other in OTHERS)]
)
def test_killed_at_any_step_it_is_old_or_new_and_the_next_command_recovers(fork, effort, prepare):
    fork.add_patch("ours", engine_with(line_2="ours"))
    fork.add_patch("other", {"vllm/other.py": "other = 1\n"})
    fork.run("sync")
    fork.run("edit")
    command, status = prepare(fork)
    saved = shutil.copytree(fork.root, fork.folder / "saved")
    old = state(fork)
    fork.run(*command, status=status)
    new, seen = state(fork), []

    for steps in itertools.count(1, 1 if effort > 1 else 9):
        shutil.rmtree(fork.root)
        shutil.copytree(saved, fork.root)
        killed = [sys.executable, "-c", KILLED, str(steps), *command]
        done = subprocess.run(killed, cwd=fork.root, env=fork.env, capture_output=True)
        if done.returncode != 9:
            break
        copy = shutil.copytree(fork.patchset, fork.folder / f"left-{steps}")
        pending.recover(copy)
        seen.append(snapshot(copy))
        assert seen[-1] in (old[0], new[0]), steps

        fork.run("status")
        if state(fork) != new:
            fork.run(*command, status=status)
        assert state(fork) == new, steps
    assert done.returncode == status
    assert (seen[0], seen[-1]) == (old[0], new[0])
