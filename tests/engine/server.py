"""A real `vllm serve`, started as a user starts it."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
import requests

from replies import metric

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLACES = 4
"""How many sequences the shared server runs at a time."""
UNIPROC = "vllm.v1.executor.uniproc_executor.UniProcExecutor"
"""The executor of one GPU. Unless it is named so, a CPU starts one more process, for the worker."""


@dataclass
class Server:
    model: str
    url: str
    process: subprocess.Popen
    log_file: Path

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=300)

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def listening_addresses(self):
        """Those of all its processes."""
        parent = psutil.Process(self.process.pid)
        processes = [parent, *parent.children(recursive=True)]
        sockets = [each for process in processes for each in process.net_connections()]
        return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}

    def wait_until_idle(self):
        for _ in range(600):
            if metric(self, "num_requests_running") + metric(self, "num_requests_waiting") == 0:
                return
            time.sleep(0.05)
        raise AssertionError("A request is still running.")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def serve(folder, model, *options, env=None):
    port = free_port()
    # The testbed's default host is loopback, and a test checks that. On a GPU we must say so.
    host = [] if "CPU_TESTBED_KERNELS" in os.environ else ["--host", "127.0.0.1"]
    command = ["vllm", "serve", str(model), "--port", str(port), *host, *options]
    return started(folder, command, model, port, env)


@contextlib.contextmanager
def started(folder, command, model, port, env=None):
    defaults = {"XDG_CONFIG_HOME": str(folder / "config")}
    if "CPU_TESTBED_KERNELS" in os.environ:
        defaults["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # Or each process imports vLLM again.
    with (folder / "server.log").open("wb") as log:
        process = subprocess.Popen(
            command,
            env=os.environ | defaults | (env or {}),
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    server = Server(str(model), f"http://127.0.0.1:{port}", process, folder / "server.log")
    try:
        _wait_until_healthy(server)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_healthy(server):
    deadline = time.monotonic() + 900
    while server.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(requests.RequestException):
            if requests.get(f"{server.url}/health", timeout=5).ok:
                return
        time.sleep(0.2)
    raise AssertionError(f"The server did not come up:\n{server.log[-8000:]}")
