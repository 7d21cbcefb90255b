"""Set up the CPU testbed: the plugin, its compiled kernels and its environment variables."""

import os
import platform
from pathlib import Path

from vllm_fork import bundled, storage
from vllm_fork.errors import ForkError
from vllm_fork.filetree import read_folder
from vllm_fork.patchset.config import Pin
from vllm_fork.run import cpu_kernels
from vllm_fork.run.environment import Environment

_PACKAGE = "vllm_cpu_testbed"
_DIST_INFO = {
    "METADATA": f"Metadata-Version: 2.1\nName: {_PACKAGE}\nVersion: 0\n",
    "entry_points.txt": f"[vllm.platform_plugins]\ncpu_testbed = {_PACKAGE}:register\n",
}
_DEFAULTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
}
BANNER = (
    "No GPU found: this is the CPU testbed. It runs the wheel's real engine slowly, for testing; "
    "CUDA kernels, CUDA graphs and torch.compile do not run. Servers listen on 127.0.0.1 unless "
    "given --host, and usage statistics are off."
)


def check_machine() -> None:
    """Raise unless the CPU can run the testbed."""
    if platform.machine() != "x86_64" or "avx2" not in Path("/proc/cpuinfo").read_text().split():
        raise ForkError("There is no GPU, and the CPU testbed needs an x86_64 CPU with AVX2.")


def prepare(environment: Environment, pin: Pin, env: dict[str, str]) -> dict[str, str]:
    """Set up the plugin and the kernels, and return the variables that put vLLM on the CPU."""
    library = cpu_kernels.ensure_library(environment, pin)
    # Half of the cores: the API server and the scheduler need the rest.
    threads = max(1, len(os.sched_getaffinity(0)) // 2)
    env = {**_DEFAULTS, "OMP_NUM_THREADS": str(min(threads, 8)), **env}
    env.pop("VLLM_TARGET_DEVICE", None)  # As "cpu", it makes vLLM skip platform plugins.
    env.pop("TORCH_COMPILE_DISABLE", None)  # It kills the engine on a request for logprobs.
    if "VLLM_PLUGINS" in env:
        env["VLLM_PLUGINS"] += ",cpu_testbed"
    env["PYTHONPATH"] = os.pathsep.join(
        filter(None, [env.get("PYTHONPATH"), str(_ensure_plugin())])
    )
    return env | {"CPU_TESTBED_KERNELS": str(library)}


def _ensure_plugin() -> Path:
    """The plugin as a distribution for PYTHONPATH, which leaves the environment as users get it."""
    files = {f"{_PACKAGE}/{name}": f.content for name, f in read_folder(bundled.TESTBED).items()}
    files |= {f"{_PACKAGE}-0.dist-info/{name}": text.encode() for name, text in _DIST_INFO.items()}
    folder = storage.hold(storage.cache("testbed") / f"plugin-{storage.key(files)}")
    with storage.locked(folder):
        if not folder.exists():
            with storage.staged(folder) as draft:
                for name, content in files.items():
                    storage.write(draft / name, content)
    return folder
