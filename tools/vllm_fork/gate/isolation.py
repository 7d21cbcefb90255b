"""Keep a test to loopback and to its scratch folders, and let it leave no process behind."""

import errno
import functools
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_fork import process, scratch
from vllm_fork.confinement import landlock
from vllm_fork.errors import ForkError
from vllm_fork.process import CommandFailed

INSIDE = Path(__file__).with_name("inside")
WORKER = INSIDE / "worker.py"

_UNSHARE = ("unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child")
_PYTHON = (sys.executable, "-I", "-S")
# CUDA opens its devices for writing, and names its threads through /proc.
_KERNELS_FOLDERS = ("/dev", "/proc")


def require(is_confined: bool = True) -> None:
    """Raise unless tests can be isolated on this machine."""
    _find_unshare()
    if is_confined:
        with scratch.folder() as folder:
            try:
                process.run([*launcher(folder, []), *_PYTHON, WORKER], cwd=folder)
            except CommandFailed as failure:
                raise ForkError(
                    f"The gate cannot keep tests from changing your files:{failure.tail}",
                    "If you trust the tests, `gate` takes --unconfined.",
                ) from None


def launcher(tmp: Path, writable: Sequence[Path] | None) -> list[str]:
    """Return the start of a command that can write to `tmp` and `writable`, or if None anywhere.

    Read-only mounts need no more than the namespaces do. Landlock keeps a test from undoing them,
    except in its first version, under which Triton could not move a kernel into its cache.
    """
    command = list(_find_unshare())
    if writable is None:
        return command
    folders = [str(folder.resolve()) for folder in (tmp, *writable)] + list(_KERNELS_FOLDERS)
    command += [*_PYTHON, str(INSIDE / "mounts.py"), *folders, "--"]
    if landlock.version() >= landlock.RENAMES_ACROSS_FOLDERS:
        command += [*_PYTHON, landlock.__file__, "/tmp", *folders, "--"]
    return command


def is_blocked_write(message: str) -> bool:
    """Return whether a test's failure is that of a write to a read-only place."""
    return f"[Errno {errno.EROFS}]" in message


@functools.cache
def _find_unshare() -> tuple[str, ...]:
    """Return the `unshare` command that works here, or raise if none does.

    Anyone but root needs a user namespace as well.
    """
    if not shutil.which(_UNSHARE[0]):
        raise ForkError(
            "The gate needs `unshare` to keep tests from the network.", "Install util-linux."
        )
    for prefix in (_UNSHARE, (*_UNSHARE, "--map-root-user")):
        try:
            process.run([*prefix, sys.executable, WORKER])
            return prefix
        except CommandFailed as failure:
            reason = failure.tail
    raise ForkError(
        f"The gate cannot make the namespaces that keep tests from the network:{reason}",
        "Allow user namespaces. On Ubuntu: `sudo sysctl "
        "kernel.apparmor_restrict_unprivileged_userns=0`. A container needs --privileged.",
    )
