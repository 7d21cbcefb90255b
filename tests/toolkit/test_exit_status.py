"""Odd input and odd streams get a message and the documented status."""

import os
import subprocess
import sys

import pytest

from sandbox import COMMAND, write

pytestmark = pytest.mark.slow

WITH_A_BUG = """
import sys
from vllm_fork import cli, status
def collect(fork): raise {}("at http://me:hunter2@127.0.0.1/")
status.collect = collect
sys.argv[1:] = ["status"]
cli.main()
"""


def run(fork, command, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.run(command, cwd=fork.root, env=fork.env, **streams | options)


@pytest.mark.parametrize("kind", ["TypeError", "EOFError"])
def test_a_bug_has_a_status_of_its_own(cold, kind):
    command = [sys.executable, "-c", WITH_A_BUG.format(kind)]
    assert "Traceback" in run(cold, command, text=True).stderr
    del cold.env["VLLM_FORK_TRACEBACK"]
    done = run(cold, command, text=True)
    assert done.returncode == 70
    cause, remedy = done.stderr.splitlines()
    assert cause.startswith("error: vllm-fork failed unexpectedly, at cli/status.py, line ")
    assert cause.endswith(f"{kind}: at http://127.0.0.1/")
    assert "VLLM_FORK_TRACEBACK=1" in remedy


@pytest.mark.parametrize(
    ("command", "stream"),
    [("status", "stdout"), ("--help", "stdout"), ("build", "stdout"), ("build", "stderr")],
)
def test_a_closed_pipe_ends_quietly(fork, command, stream):
    reader, writer = os.pipe()
    os.close(reader)
    done = run(fork, [*COMMAND, command], **{stream: writer})
    os.close(writer)
    assert done.returncode == 141
    assert all(line.startswith(b"Splicing") for line in (done.stderr or b"").splitlines())


def test_another_pipe_that_breaks_is_an_error(cold):
    done = run(cold, [sys.executable, "-c", WITH_A_BUG.format("BrokenPipeError")])
    assert (done.returncode, done.stderr[:7]) == (2, b"error: ")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("add - <&-", 2, "error: stdin holds no diff."),
        ("status >/dev/full", 2, "error: No space left on device."),
        ("build >&- 2>&-", 0, ""),
    ],
)
def test_a_stream_that_is_closed_or_full(fork, words, status, message):
    done = run(fork, ["sh", "-c", f'"$@" {words}', "sh", *COMMAND], text=True)
    assert (done.returncode, done.stderr.partition("\n")[0]) == (status, message)
    assert "Exception" not in done.stderr


def test_output_that_the_locale_cannot_encode(fork):
    fork.env["PYTHONIOENCODING"] = "utf-8:strict"
    wheel = run(fork, [*COMMAND, "build", "--out", b"caf\xe9"], check=True).stdout.strip()
    assert b"/caf\xe9/" in wheel
    assert os.path.isfile(wheel)

    fork.env["PYTHONIOENCODING"] = "ascii"
    fork.add_patch("café", {"vllm/new.py": ""})
    assert b"caf\\xe9.patch" in run(fork, [*COMMAND, "status"], check=True).stdout


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("number = 1", "number = " + "[" * 600, "is nested too deeply"),
        ("number = 1", "number = " + "1" * 5000, "a number with too many digits"),
        ("number = 1", "number = 0x" + "f" * 5000, "a number with too many digits"),
        ("number = 1", "number = " + "1" * 400, "`release.number` must be 9223372036854775807 or"),
        ('"1.0.0"', f'"1.{"1" * 5000}"', "must be a version"),
    ],
    ids=range(5),
)
def test_extreme_values_in_fork_toml(cold, old, new, cause):
    cold.configure(old, new)
    assert cause in cold.fails("status")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[index]\nurl = "http://127.0.0.1:1/"', "Expected `array`, got `object` - at `$.index`"),
        ("pip = 1", "Expected `object`, got `int` - at `$.pip`"),
        ("[pip]\nextra-index-url = [1]", "Expected `str`, got `int`"),
        ("index = " + "[" * 600, "is nested too deeply"),
    ],
    ids=range(4),
)
def test_a_uv_toml_of_the_wrong_shape(cold, text, cause):
    write(cold.folder, {"home/.config/uv/uv.toml": text})
    message = cold.fails("sync")
    assert message.startswith(f"{cold.folder}/home/.config/uv/uv.toml ")
    assert cause in message


def test_malformed_arguments_and_variables(fork):
    assert "is not a valid URL" in fork.fails("add", "http://[127.0.0.1/x.patch")
    huge = "9" * 5000
    for cause, text in {
        "belongs to no hunk": f"--- a/x\n+++ b/x\n@@ -{huge} +1 @@\n-a\n+b\n",
        "has the date": f"Date: 1 Jan {huge[:30]} 00:00 +0000\n\n--- a/x\n+++ b/x\n",
    }.items():
        write(fork.folder, {"odd.patch": text})
        assert cause in fork.fails("add", fork.folder / "odd.patch")
    write(fork.patchset, {"gate.toml": "standing = ["})
    assert "gate.toml is not valid TOML" in fork.fails("init", fork.folder / "new")
    fork.env["CXX"] = "g++ '-DOPEN"
    assert "CXX is not a command" in fork.fails("build", "--from-source")
