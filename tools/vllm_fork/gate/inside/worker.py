"""The first process of a new PID and network namespace. It runs one test file after another.

Each file gets a fork of a process that has imported the modules named as arguments, which saves
importing torch and vLLM again. When stdin closes this process ends, and the kernel ends the others.
"""

import contextlib
import fcntl
import importlib
import json
import os
import select
import signal
import socket
import struct
import sys
import time
import traceback
from typing import Any, NoReturn

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def main() -> None:
    if os.getpid() != 1:
        sys.exit("The worker must have a PID namespace of its own.")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if not (server := os.fork()):
        _serve(sys.argv[1:])
    hangup = select.poll()
    hangup.register(sys.stdin, 0)
    while not hangup.poll(50):
        while (ended := os.waitpid(-1, os.WNOHANG)[0]) and ended != server:
            pass
        if ended:
            return


def _serve(preloads: list[str]) -> NoReturn:
    jobs, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for name in preloads:
        sys.path.insert(0, os.getcwd())
        with contextlib.suppress(Exception):  # Pytest will meet the same error, and report it.
            importlib.import_module(name)
    for line in jobs:
        if not (child := os.fork()):
            replies.close()
            _test(json.loads(line))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)  # Whatever the file left running in this namespace.
            time.sleep(0.1)
        print(status, file=replies, flush=True)
    os._exit(0)


def _test(job: dict[str, Any]) -> NoReturn:
    status = 3
    try:
        for stream in (1, 2):
            os.dup2(os.open(job["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), stream)
        import pytest

        recorder = importlib.import_module("recorder").Recorder(job)
        sys.argv = ["pytest", "--rootdir=.", "-p", "no:cacheprovider", "-v", "--tb=short"]
        status = pytest.main([*sys.argv[1:], job["file"]], plugins=[recorder])
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    main()
