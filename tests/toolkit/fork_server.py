"""Run `vllm-fork` in forks of one process that has imported it, which saves most of its start.

Each line on stdin is a request, and each line on stdout is that command's exit status.
"""

import importlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

TIMEOUT = 120


class ForkServer:
    def __init__(self, bytecode):
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env={"PYTHONPYCACHEPREFIX": str(bytecode)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, args, cwd, env):
        with tempfile.TemporaryDirectory() as folder:
            outputs = [Path(folder, name) for name in ("stdout", "stderr")]
            request = {"args": args, "cwd": cwd, "env": env, "outputs": outputs}
            print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
            status = int(self.process.stdout.readline())
            return subprocess.CompletedProcess(args, status, *(o.read_text() for o in outputs))

    def stop(self):
        self.process.communicate()


def serve():
    import vllm_fork

    for module in pkgutil.walk_packages(vllm_fork.__path__, "vllm_fork."):
        if not module.name.startswith(("vllm_fork.__main__", "vllm_fork.gate.inside")):
            importlib.import_module(module.name)
    for line in sys.stdin:
        child = os.fork()
        if not child:
            os._exit(command(**json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def command(args, cwd, env, outputs):
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream, path in enumerate(outputs, 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        signal.alarm(TIMEOUT)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        sys.argv = ["vllm-fork", *args]
        importlib.import_module("vllm_fork.cli").main()
    except SystemExit as ending:
        return ending.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


if __name__ == "__main__":
    serve()
