"""`doctor`: find what this machine lacks or forbids, before a long command runs into it."""

import re
from collections.abc import Callable, Iterator

from vllm_fork import git, process
from vllm_fork.errors import ForkError
from vllm_fork.gate import isolation
from vllm_fork.intake import fuzz
from vllm_fork.run import cpu_kernels, launch
from vllm_fork.text import decode

_LEAST_GCC = 12


def problems() -> Iterator[str]:
    """Run every check, and yield the cause and the remedy of each that fails."""
    checks: list[Callable[[], object]] = [
        lambda: git.require_version(merges=True),
        _check_hardware,
        isolation.require,
        fuzz.require_gnu_patch,
    ]
    for check in checks:
        try:
            check()
        except ForkError as error:
            yield f"{error.cause}\n{error.remedy}".strip()


def _check_hardware() -> None:
    if not launch.detect_gpus():
        compiler = cpu_kernels.find_compiler()
        banner = decode(process.run([*compiler, "--version"]))
        major = re.search(r"\) (\d+)\.", banner)
        if "Free Software" in banner and major and int(major[1]) < _LEAST_GCC:
            raise ForkError(
                f"The CPU testbed needs g++ {_LEAST_GCC}, and {compiler[0]} is version {major[1]}.",
                "Install a newer one, and name it in CXX.",
            )
