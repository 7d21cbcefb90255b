"""Two hosts made of namespaces, with a cable between them and no route out.

Each has its own processes, name, shared memory and disk. The disk holds its install and its home,
and has the same path on both, as on machines that were set up alike.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from vllm import envs

from pages import code_block
from peers import path_with

ADDRESSES = {"head": "10.0.0.1", "worker": "10.0.0.2"}
MACS = {"head": "02:00:00:00:00:01", "worker": "02:00:00:00:00:02"}
PEERS = Path(os.environ["PEERS"])
TOOLS = PEERS.parent / "bin"
IS_ROOT = os.geteuid() == 0
INHERITED = ("CPU_TESTBED_KERNELS", "OMP_", "TORCHDYNAMO_", "TRITON_INTERPRET", "VLLM_", "LANG")
BOOT = """set -e
mount --bind "$1" "$2"
mount --bind "$1/hosts" /etc/hosts
mount -t tmpfs shm /dev/shm
hostname "$3"
ip link set lo up
echo up
cat"""


def install(folder, requirement):
    """Make an environment with its own vLLM, and links to this one's other packages."""
    uv = [TOOLS / "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--relocatable", "--python", sys.executable, folder], check=True)
    # uv would keep half a gigabyte for each wheel.
    options = ["--no-deps", "--no-cache", "--python", folder / "bin/python"]
    subprocess.run([*uv, "pip", "install", *options, requirement], check=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("vllm") and not (packages / package.name).exists():
            (packages / package.name).symlink_to(package)
    for command in "ray", "serve":
        script = folder / "bin" / command
        script.write_text(f'#!/bin/sh\nexec python "{PEERS}/ray/bin/{command}" "$@"\n')
        script.chmod(0o755)
    return folder


class Host:
    """Its processes end when this one does, since their init then reads the end of a pipe."""

    def __init__(self, name, folder, disk, environment, token, neighbour=None):
        self.name, self.folder, self.address = name, folder / name, ADDRESSES[name]
        for part in "venv", "home", "tmp":
            (self.folder / part).mkdir(parents=True)
        # What vLLM has learnt of its models' classes. It would start a process to learn it again.
        learnt = Path(envs.VLLM_CACHE_ROOT, "modelinfos")
        if learnt.is_dir():
            shutil.copytree(learnt, self.folder / "home/.cache/vllm/modelinfos")
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (self.folder / "hosts").write_text("".join(f"{ip} {host}\n" for host, ip in names.items()))
        self.disk = disk
        self.env = {key: value for key, value in os.environ.items() if key.startswith(INHERITED)}
        self.env.pop("VLLM_CACHE_ROOT", None)
        self.env |= path_with("ray") | {
            "PATH": os.pathsep.join([f"{disk}/venv/bin", os.defpath, "/usr/sbin", "/sbin"]),
            "HOME": f"{disk}/home",
            "TMPDIR": f"{disk}/tmp",
            "HF_HUB_OFFLINE": "1",
            "VLLM_HOST_IP": self.address,
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # Or each process imports vLLM again.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_DEDUP_LOGS": "0",
            # A small machine starts both hosts' processes at once, and Ray would give up on them.
            "RAY_worker_niceness": "0",
            "RAY_worker_register_timeout_seconds": "300",
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
            "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
        }
        # Only one who is root on both hosts can lay the cable.
        as_root = neighbour.enter() if neighbour else []
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        if not neighbour and not IS_ROOT:
            unshare.append("--map-root-user")
        self.init = subprocess.Popen(
            [*as_root, *unshare, "sh", "-c", BOOT, "boot", self.folder, disk, name],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.init.stdout.readline() == b"up\n"
        self.run("mount", "--bind", environment, disk / "venv")

    def enter(self, *namespaces):
        user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self.init.pid}", *user, *namespaces]

    def start(self, *command):
        """Return a job whose `log` is a file, since Ray's daemons would hold a pipe open."""
        processes = f"--pid=/proc/{self.init.pid}/ns/pid_for_children"
        enter = self.enter("--net", "--uts", "--mount", processes)
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".log", delete=False) as log:
            process = subprocess.Popen(
                [*enter, "env", f"--chdir={self.disk}", *map(str, command)],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return Job(process, Path(log.name))

    def run(self, *command):
        job = self.start(*command)
        assert job.wait() == 0, job.log[-8000:]
        return job.log

    def cut_off(self):
        """Drop every packet without a word, as a dead switch does."""
        self.run("ip", "address", "flush", "dev", "eth0")

    def shut_down(self):
        self.init.communicate()


class Job:
    def __init__(self, process, log_file):
        self.process, self.log_file = process, log_file

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def wait(self):
        return self.process.wait(900)

    def wait_until(self, condition, pause=1):
        """Fail if the job ends first."""
        deadline = time.monotonic() + 900
        while True:
            has_ended = self.process.poll() is not None
            if condition():
                return
            assert not has_ended, self.log[-8000:]
            assert time.monotonic() < deadline, self.log[-8000:]
            time.sleep(pause)


def _lay_cable(head, worker):
    ends = ["name", "eth0", "type", "veth", "peer", "name", "eth0", "netns", str(worker.init.pid)]
    subprocess.run([*head.enter("--net"), "ip", "link", "add", *ends], env=head.env, check=True)
    for host, other in (head, worker), (worker, head):
        host.run("ip", "link", "set", "eth0", "address", MACS[host.name], "up")
        host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
        # With no ARP to fail, the kernel cannot tell anyone that the other host is gone.
        host.run("ip", "neighbour", "add", other.address, "lladdr", MACS[other.name], "dev", "eth0")
        assert [route.split()[0] for route in host.run("ip", "route").splitlines()] == [
            "10.0.0.0/24"
        ]


@contextlib.contextmanager
def cluster(folder, head_environment, worker_environment, dashboard=False):
    """Yield two hosts that have joined by the page's commands, and believe in one GPU each."""
    token = secrets.token_hex()
    with contextlib.ExitStack() as stack:
        # The paths of Ray's sockets must be short.
        disk = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="", dir="/tmp")))
        head = Host("head", folder, disk, head_environment, token)
        stack.callback(head.shut_down)
        worker = Host("worker", folder, disk, worker_environment, token, head)
        stack.callback(worker.shut_down)
        _lay_cable(head, worker)

        machine = "--num-gpus 1 --num-cpus 3 --object-store-memory 100000000"
        start, join = (code_block("guides/ray.md", f"ray start --{x}") for x in ("head", "address"))
        head.run("sh", "-c", f"{start.strip()} {machine} --include-dashboard {dashboard}")
        worker.run("sh", "-c", f"{join.strip()} {machine}")
        yield head, worker
