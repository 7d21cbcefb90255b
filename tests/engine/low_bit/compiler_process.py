"""Run jobs where Triton's interpreter is off: each in a fresh fork of one process.

The jobs share that process's imports and one Triton cache. A kernel that comes from the cache
is still counted as compiled. A job fails if anything that it compiled has a `wgmma` race.
"""

import atexit
import functools
import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

_ENGINE_TESTS = Path(__file__).parents[1]
BENCHMARKS = _ENGINE_TESTS.parents[1] / "benchmarks" / "gpu"


class JobFailed(Exception):
    """Its message is the job's traceback."""


def ask(job, *arguments):
    """What `job`, a name such as "dry_run.start", returns. Both ways, values travel as JSON."""
    process = _start()
    print(json.dumps([job, arguments], default=str), file=process.stdin, flush=True)
    reply = json.loads(process.stdout.readline())
    if "error" in reply:
        raise JobFailed(reply["error"])
    return reply["result"]


@functools.cache
def _start():
    env = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(_ENGINE_TESTS), *sys.path, str(BENCHMARKS)])
    process = subprocess.Popen(
        [sys.executable, "-m", __name__],
        env=os.environ | env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(process.communicate)
    return process


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # gemlite prints as it is imported.

    import torch._dynamo  # noqa: F401  # A dispatch mode would import it in each job.
    from triton.runtime.cache import triton_key

    from low_bit import dry_run

    triton_key()  # It hashes all of Triton, once.
    dry_run.record_compilations()
    for request in sys.stdin:
        child = multiprocessing.get_context("fork").Process(target=_run, args=(request, replies))
        child.start()
        child.join()
        if child.exitcode:
            error = f"The job's process ended with {child.exitcode}."
            print(json.dumps({"error": error}), file=replies, flush=True)


def _run(request, replies):
    from low_bit import dry_run, wgmma

    job, arguments = json.loads(request)
    try:
        reply = {"result": pkgutil.resolve_name(f"low_bit.{job}")(*arguments)}
        wgmma.assert_no_races(dry_run.compiled)
    except Exception:
        reply = {"error": traceback.format_exc()[-6000:]}
    print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = tempfile.tempdir = folder
        _serve()
