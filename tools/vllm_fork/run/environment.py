"""Cached virtual environments that hold vLLM.

A command holds a shared lock on its environment for as long as it runs, and changing one needs
an exclusive lock. So the wheel is swapped in place, in seconds, when nothing is using it, and
goes into a second environment when something is.
"""

import fcntl
import itertools
import json
import os
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import console, storage
from vllm_fork.sync import installer

_CONTENTS = "vllm-fork.json"


@dataclass(frozen=True)
class Contents:
    version: str
    extras: frozenset[str]
    sha256: str | None = None
    """Of a wheel that was given as a file, and so may differ from others of its version."""

    def has_wheel_of(self, wanted: "Contents") -> bool:
        return (self.version, self.sha256) == (wanted.version, wanted.sha256)

    def satisfies(self, wanted: "Contents") -> bool:
        return self.has_wheel_of(wanted) and self.extras >= wanted.extras


@dataclass(frozen=True)
class Environment:
    path: Path

    @property
    def python(self) -> Path:
        return self.path / "bin" / "python"

    @property
    def site_packages(self) -> Path:
        return Path(sysconfig.get_path("purelib", "venv", {"base": str(self.path)}))

    @property
    def contents(self) -> Contents | None:
        """None unless the last installation ran to its end."""
        try:
            record = json.loads((self.path / _CONTENTS).read_bytes())
            return Contents(record["version"], frozenset(record["extras"]), record.get("sha256"))
        except (OSError, ValueError, KeyError):
            return None

    def record(self, contents: Contents) -> None:
        record = vars(contents) | {"extras": sorted(contents.extras)}
        storage.write(self.path / _CONTENTS, json.dumps(record).encode())

    def variables(self) -> dict[str, str]:
        env = dict(os.environ)
        env.pop("PYTHONHOME", None)
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every vLLM process would recompile torch.
        path = os.pathsep.join([str(self.python.parent), env.get("PATH", os.defpath)])
        return env | {"PATH": path, "VIRTUAL_ENV": str(self.path)}


@contextmanager
def reserved(family: str, wanted: Contents, wheel: Callable[[Path], Path]) -> Iterator[Environment]:
    """An environment with `wanted`. A command that takes over this process keeps the reservation.

    Environments of one `family` can stand in for each other. `wheel` is given a scratch folder
    and returns the file to install.
    """
    environment, lock = _acquire(family, wanted, wheel)
    try:
        yield environment
    finally:
        os.close(lock)


def _acquire(
    family: str, wanted: Contents, wheel: Callable[[Path], Path]
) -> tuple[Environment, int]:
    folder = storage.cache("environments", storage.key(family, sys.base_prefix, sys.version))
    with storage.locked(folder):
        for existing in map(Environment, sorted(folder.glob("[0-9]*/"))):
            if existing.contents and existing.contents.satisfies(wanted):
                fcntl.flock(lock := _lock_file(existing), fcntl.LOCK_SH)
                return existing, lock
        for number in itertools.count():
            environment = Environment(folder / str(number))
            lock = _lock_file(environment)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(lock)
        _install(environment, wanted, wheel)
        fcntl.flock(lock, fcntl.LOCK_SH)
        return environment, lock


def _lock_file(environment: Environment) -> int:
    descriptor = os.open(f"{environment.path}.lock", os.O_RDWR | os.O_CREAT, 0o666)
    os.set_inheritable(descriptor, True)
    return descriptor


def _install(environment: Environment, wanted: Contents, wheel: Callable[[Path], Path]) -> None:
    before = environment.contents
    requirements, options = [f"vllm=={wanted.version}"], []
    with tempfile.TemporaryDirectory(prefix="wheel-", dir=environment.path.parent) as scratch:
        if not before or not before.has_wheel_of(wanted):
            requirements = [str(wheel(Path(scratch)))]
        if not before:
            title = f"Installing vllm {wanted.version} and its dependencies (several GB, once)"
            storage.remove(environment.path)
            installer.run("venv", "--no-project", "--python", sys.executable, str(environment.path))
        elif not before.has_wheel_of(wanted):
            title = f"Swapping in vllm {wanted.version}"
            options = ["--reinstall-package=vllm"]
            if before.extras >= wanted.extras:
                options.append("--no-cache")  # uv would keep half a gigabyte for each wheel.
        else:
            title = f"Installing {', '.join(sorted(wanted.extras - before.extras))}"
        install = ["pip", "install", "--python", str(environment.python), *options]
        requirements += sorted(wanted.extras)
        with console.progress(title):
            if before and wanted.extras - before.extras:  # A typo must not cost the environment.
                installer.run(*install, "--dry-run", "--", *requirements)
            (environment.path / _CONTENTS).unlink(missing_ok=True)
            installer.run(*install, "--", *requirements)
    environment.record(wanted)
