"""Keep a script from the vLLM installs that the user really has."""

import glob
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_fork import console, process
from vllm_fork.errors import ForkError, itemize
from vllm_fork.intake import scratch_install

_IN_A_PREFIX = "lib*/python*/*-packages/vllm/__init__.py"
_UNSHARE = ("unshare", "--mount")


def find(near: Iterable[Path]) -> list[Path]:
    """Return the `vllm` folders of the system, of the environments in use, and of those nearby.

    An environment is nearby if it lies in one of the given folders, or in a folder above one.
    """
    home = Path.home()
    prefixes = {Path(sys.base_prefix), Path("/usr/local"), home / ".local"}
    prefixes.update(Path(folder).parent for folder in os.get_exec_path())
    prefixes.update(Path(os.environ.get(name, "/usr")) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    holders = {
        home,
        Path("/opt"),
        *(ancestor for folder in near for ancestor in (folder, *folder.parents)),
    }
    patterns = [glob.escape(str(prefix)) for prefix in prefixes]
    patterns += [os.path.join(glob.escape(str(holder)), "*") for holder in holders]
    modules = (
        module
        for pattern in patterns
        for module in glob.glob(os.path.join(pattern, _IN_A_PREFIX), include_hidden=True)
    )
    return sorted({Path(module).parent.resolve() for module in modules})


@contextmanager
def guard(installs: list[Path], scratch: Path) -> Iterator[list[str]]:
    """Yield the start of a command to which each install is the `vllm` folder `scratch`.

    That takes a mount namespace. Where there is none, raise afterwards if an install has changed.
    """
    if launcher := _find_launcher(installs, scratch):
        console.say(f"The scratch install stands in for:{itemize(list(map(str, installs)))}")
        yield launcher
        return
    before = {install: scratch_install.stamp_files(install) for install in installs}
    try:
        yield []
    finally:
        for install, stamps in before.items():
            _require_unchanged(install, stamps)


def _find_launcher(installs: list[Path], scratch: Path) -> list[str] | None:
    """Anyone but root needs a user namespace as well."""
    if not installs:
        return None
    mounts = [shlex.join(["mount", "--bind", str(scratch), str(install)]) for install in installs]
    # The current folder may lie under one of the mounts, so it is entered again.
    shell = ["sh", "-c", " && ".join([*mounts, 'cd "$PWD"', 'exec "$@"']), "sh"]
    for unshare in (_UNSHARE, (*_UNSHARE, "--map-root-user")):
        with suppress(ForkError):
            process.run([*unshare, *shell, "true"])
            return [*unshare, *shell]
    return None


def _require_unchanged(install: Path, before: scratch_install.Stamps) -> None:
    after = scratch_install.stamp_files(install) if install.exists() else {}
    if changed := scratch_install.changed_paths(before, after):
        raise ForkError(
            f"The script changed your own install, {install}, which cannot be hidden from it on a "
            f"machine that forbids mount namespaces:{itemize(changed)}",
            f"Nothing was added. `vllm-fork add --installed {shlex.quote(str(install))}` takes "
            "what it changed, and reinstalling vLLM undoes it.",
        )
