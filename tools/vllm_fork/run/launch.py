"""Choose the wheel and the hardware, and hand this process over to the command."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from vllm_fork import console, process, storage
from vllm_fork.build import official, version, wheel, wheel_info
from vllm_fork.errors import ForkError
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Patchset
from vllm_fork.process import CommandFailed
from vllm_fork.run import environment, testbed
from vllm_fork.run.environment import Contents, Environment

_NO_USAGE_STATISTICS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}


def launch(
    patchset: Patchset,
    command: Sequence[str],
    *,
    stock: bool,
    given: Path | None,
    extras: Sequence[str],
) -> NoReturn:
    """Install the wheel if need be, and replace this process with the command."""
    pin, architecture, on_gpu = patchset.config.pins[VLLM], platform.machine(), bool(detect_gpus())
    base = official.base_artifact(patchset.config, architecture)

    def get_wheel(scratch: Path) -> Path:
        return given or (
            base.ensure_downloaded() if stock else wheel.build(patchset, scratch, architecture)
        )

    if given:
        wanted = Contents(
            wheel_info.read(given).version, frozenset(extras), storage.sha256_of(given)
        )
    else:
        name = base.version if stock else version.of(patchset, base.version, base=base.sha256)
        wanted = Contents(name, frozenset(extras))
    with environment.reserve(family(base.sha256, stock), wanted, get_wheel) as venv:
        env = prepare_variables(venv, pin, on_gpu, venv.variables())
        if not on_gpu:
            console.say(testbed.BANNER)
        process.exec_command(command, env)


def family(official_sha256: str, stock: bool = False) -> str:
    """Return the name under which environments with the same dependencies are kept."""
    return f"{official_sha256} stock={stock}"


def prepare_variables(
    venv: Environment, pin: Pin, on_gpu: bool, env: dict[str, str]
) -> dict[str, str]:
    """Set up the testbed if there is no GPU, and return the variables for vLLM."""
    env = env | _NO_USAGE_STATISTICS
    return env if on_gpu else testbed.prepare(venv, pin, env)


def detect_gpus() -> list[str]:
    """Return the names of the GPUs. With none, raise unless the testbed can run here."""
    if sys.platform != "linux":
        raise ForkError("vLLM's wheel runs on Linux only.", "`vllm-fork build` works anywhere.")
    listing = b""
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and shutil.which("nvidia-smi"):
        with suppress(CommandFailed):
            listing = process.run(["nvidia-smi", "--list-gpus"])
    if not (gpus := re.findall(r"(?m)^GPU \d+: (.*?)(?: \(UUID.*)?$", listing.decode())):
        testbed.check_machine()
    return gpus
