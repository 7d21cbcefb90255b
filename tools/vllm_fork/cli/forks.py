"""The fork that a command works on, after clearing up behind any command that was killed."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_fork.patchset.fork import Fork, Patchset


def find(start: Path) -> "Fork":
    from vllm_fork.patchset.fork import Fork

    fork = Fork.find(start)
    settle(fork)
    return fork


def find_or_bundled(start: Path, quiet: bool = False) -> "Fork":
    from vllm_fork.patchset.fork import Fork

    fork = Fork.find_or_bundled(start, quiet)
    settle(fork)
    return fork


def buildable(start: Path, warn: bool = True) -> tuple["Fork", "Patchset"]:
    from vllm_fork.patchset.config import VLLM
    from vllm_fork.series import workspace
    from vllm_fork.sync import submodule

    fork = find_or_bundled(start)
    patchset = fork.load()
    if warn and fork.patchset.parent == fork.root:
        workspace.warn_of_unexported(fork, patchset)
        submodule.warn_if_stale(fork, patchset.config.pins[VLLM])
    return fork, patchset


def settle(fork: "Fork") -> bool:
    if not fork.rebase_record.exists():
        return False
    from vllm_fork.rebase import operation

    return operation.settle(fork)
