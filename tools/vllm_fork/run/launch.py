"""Choose the wheel and the hardware, and hand this process over to the command."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

from vllm_fork import console, process, storage
from vllm_fork.build import official, version, wheel, wheel_info
from vllm_fork.build.splice import Splice
from vllm_fork.errors import ForkError
from vllm_fork.package_index.artifact import Artifact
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
    """Bring an environment up to date, and replace this process with the command."""
    on_gpu = bool(detect_gpus())
    with _reserve(patchset, stock, given, frozenset(extras)) as venv:
        env = prepare_variables(venv, patchset.config.pins[VLLM], on_gpu, venv.variables())
        if not on_gpu:
            console.say(testbed.BANNER)
        process.exec_command(command, env)


@contextmanager
def _reserve(
    patchset: Patchset, stock: bool, given: Path | None, extras: frozenset[str]
) -> Iterator[Environment]:
    architecture = platform.machine()
    base = official.base_artifact(patchset.config, architecture)
    built = wheel_info.read(given) if given else None
    packages = [] if stock else patchset.patched_packages
    bases = [official.resolve_artifact(pin, architecture) for pin in packages if not built]
    reserve = partial(
        environment.reserve, family(base.sha256, built.official_packages if built else bases, stock)
    )
    with ExitStack() as reservation:
        with ExitStack() as build:  # Its processes end before the command takes over.

            @cache
            def splices() -> list[Splice]:
                return build.enter_context(wheel.prepare(patchset, architecture))

            def write(folder: Path) -> list[Path]:
                wheel.write(patchset, splices(), folder)
                return [folder / splice.file_name for splice in splices()]

            if built:
                wanted = Contents(built.version, extras, storage.sha256_of(built.path))
                reserved = reserve(wanted, lambda _: built.checked_paths())
            elif stock:
                wanted = Contents(base.version, extras)
                reserved = reserve(wanted, lambda _: [base.ensure_downloaded()])
            else:
                wanted = Contents(version.of(patchset, base.version, base=base.sha256), extras)
                reserved = reserve(wanted, write, splices=splices)
            venv = reservation.enter_context(reserved)
        yield venv


def family(official_sha256: str, packages: Sequence[Artifact], stock: bool = False) -> str:
    """Return the name under which environments with the same dependencies are kept.

    A patched package meets stock's requirement too, so it would stay for a wheel that has none.
    """
    return " ".join([official_sha256, f"stock={stock}", *(package.sha256 for package in packages)])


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
