"""The fork that a command works on, after clearing up behind any command that was killed."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_fork.patchset.fork import Fork, Patchset


def find(start: Path, merges: bool = False) -> "Fork":
    """Return the fork at or above `start`, after recovering from any killed command.

    Raise if git is too old for the command, which says whether it `merges` patches.
    """
    from vllm_fork import git
    from vllm_fork.patchset.fork import Fork

    git.require_version(merges)
    fork = Fork.find(start)
    recover_interrupted(fork)
    return fork


def find_or_bundled(start: Path, quiet: bool = False, merges: bool = False) -> "Fork":
    """Do as `find` does, but fall back on the patchset that is packaged with the toolkit."""
    from vllm_fork import git
    from vllm_fork.patchset.fork import Fork

    git.require_version(merges)
    fork = Fork.find_or_bundled(start, quiet)
    recover_interrupted(fork)
    return fork


def load_for_build(start: Path, warn: bool = True) -> tuple["Fork", "Patchset"]:
    """Return the fork and its patchset, and warn of work that a wheel would not include."""
    from vllm_fork.patchset.config import VLLM
    from vllm_fork.series import workspace
    from vllm_fork.sync import submodule

    fork = find_or_bundled(start)
    patchset = fork.load()
    if warn and fork.patchset.parent == fork.root:
        workspace.warn_of_unexported(fork, patchset)
        submodule.warn_if_stale(fork, patchset.config.pins[VLLM])
    return fork, patchset


def recover_interrupted(fork: "Fork") -> bool:
    """Clear up after a killed rebase, and return whether that rebase is now over."""
    if not fork.rebase_record.exists():
        return False
    from vllm_fork.rebase import sequencer

    return sequencer.recover_interrupted(fork)
