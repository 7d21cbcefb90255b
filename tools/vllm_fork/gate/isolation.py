"""Namespaces in which a test can reach only loopback, and can leave no process behind."""

import functools
import shutil
import sys
from pathlib import Path

from vllm_fork import process
from vllm_fork.errors import ForkError
from vllm_fork.process import CommandFailed

INSIDE = Path(__file__).with_name("inside")
WORKER = INSIDE / "worker.py"

_UNSHARE = ("unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child")


@functools.cache
def find_launcher() -> tuple[str, ...]:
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
