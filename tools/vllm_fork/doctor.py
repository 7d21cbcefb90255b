"""`doctor`: find what this machine lacks or forbids, before a long command runs into it."""

import re
from collections.abc import Callable, Iterator

from vllm_fork import process
from vllm_fork.errors import ForkError
from vllm_fork.gate import isolation
from vllm_fork.intake import fuzz
from vllm_fork.run import cpu_kernels, launch
from vllm_fork.text import decode

_LEAST_GIT = (2, 38)  # For `merge-tree --write-tree`.
_LEAST_GCC = 12


def problems() -> Iterator[str]:
    """Run every check, and yield the cause and the remedy of each that fails."""
    checks: list[Callable[[], object]] = [
        _check_git,
        _check_hardware,
        isolation.require,
        fuzz.require_gnu_patch,
    ]
    for check in checks:
        try:
            check()
        except ForkError as error:
            yield f"{error.cause}\n{error.remedy}".strip()


def _check_git() -> None:
    banner = decode(process.run(["git", "--version"])).strip()
    if tuple(map(int, re.findall(r"\d+", banner)[:2])) < _LEAST_GIT:
        least = ".".join(map(str, _LEAST_GIT))
        raise ForkError(f"Rebasing needs git {least}, and this is {banner}.", "Upgrade git.")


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
