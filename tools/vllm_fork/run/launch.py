"""Choose the wheel and the hardware, and hand this process over to the command."""

import os
import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from vllm_fork import process
from vllm_fork.build import official, version, wheel
from vllm_fork.errors import ForkError
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Patchset
from vllm_fork.process import CommandFailed
from vllm_fork.run import environment, testbed
from vllm_fork.run.environment import Contents

_NO_USAGE_STATISTICS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}


def launch(
    patchset: Patchset, command: Sequence[str], *, stock: bool, extras: Sequence[str]
) -> NoReturn:
    if sys.platform != "linux":
        raise ForkError("vLLM's wheel runs on Linux only.", "`vllm-fork build` works anywhere.")
    pin, architecture = patchset.config.pins[VLLM], platform.machine()
    base = official.artifact(pin, architecture)
    on_gpu = has_gpu()
    if not on_gpu:
        testbed.check_machine()

    def get_wheel(scratch: Path) -> Path:
        return base.path() if stock else wheel.build(patchset, scratch, architecture)

    wanted = Contents(base.version if stock else version.of(patchset), frozenset(extras))
    venv = environment.acquire(f"{base.sha256} stock={stock}", wanted, get_wheel)
    env = venv.variables() | _NO_USAGE_STATISTICS
    if not on_gpu:
        env = testbed.prepare(venv, pin, env)
    process.become(command, env)


def has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    try:
        return b"GPU " in process.run(["nvidia-smi", "--list-gpus"])
    except CommandFailed:
        return False
