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
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import uv

from vllm_fork import console, process, storage
from vllm_fork.errors import ForkError
from vllm_fork.process import CommandFailed
from vllm_fork.sync import index_settings

_CONTENTS = "vllm-fork.json"
_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")


@dataclass(frozen=True)
class Contents:
    version: str
    extras: frozenset[str]

    def satisfies(self, wanted: "Contents") -> bool:
        return self.version == wanted.version and self.extras >= wanted.extras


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
            return Contents(record["version"], frozenset(record["extras"]))
        except (OSError, ValueError, KeyError):
            return None

    def record(self, contents: Contents) -> None:
        record = {"version": contents.version, "extras": sorted(contents.extras)}
        storage.write(self.path / _CONTENTS, json.dumps(record).encode())

    def variables(self) -> dict[str, str]:
        env = dict(os.environ)
        env.pop("PYTHONHOME", None)
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every vLLM process would recompile torch.
        path = os.pathsep.join([str(self.python.parent), env.get("PATH", os.defpath)])
        return env | {"PATH": path, "VIRTUAL_ENV": str(self.path)}


def acquire(family: str, wanted: Contents, wheel: Callable[[Path], Path]) -> Environment:
    """An environment with `wanted`, reserved until this process and its children have ended.

    Environments of one `family` can stand in for each other. `wheel` is given a scratch folder
    and returns the file to install.
    """
    folder = storage.cache("environments", storage.key(family, sys.base_prefix, sys.version))
    with storage.locked(folder):
        for existing in map(Environment, sorted(folder.glob("[0-9]*/"))):
            if existing.contents and existing.contents.satisfies(wanted):
                fcntl.flock(_lock_file(existing), fcntl.LOCK_SH)
                return existing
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
        return environment


def _lock_file(environment: Environment) -> int:
    descriptor = os.open(f"{environment.path}.lock", os.O_RDWR | os.O_CREAT, 0o666)
    os.set_inheritable(descriptor, True)
    return descriptor


def _install(environment: Environment, wanted: Contents, wheel: Callable[[Path], Path]) -> None:
    before = environment.contents
    requirements, options = [f"vllm=={wanted.version}"], []
    with tempfile.TemporaryDirectory(prefix="wheel-", dir=environment.path.parent) as scratch:
        if not before or before.version != wanted.version:
            requirements = [str(wheel(Path(scratch)))]
        if not before:
            title = f"Installing vllm {wanted.version} and its dependencies (several GB, once)"
            storage.remove(environment.path)
            _uv("venv", "--no-project", "--python", sys.executable, str(environment.path))
        elif before.version != wanted.version:
            title = f"Swapping in vllm {wanted.version}"
            options = ["--no-cache"]  # uv would keep half a gigabyte for each wheel ever built.
        else:
            title = f"Installing {', '.join(sorted(wanted.extras - before.extras))}"
        install = ["pip", "install", "--python", str(environment.python), *options]
        requirements += sorted(wanted.extras)
        with console.progress(title):
            if before and wanted.extras - before.extras:  # A typo must not cost the environment.
                _uv(*install, "--dry-run", "--", *requirements)
            (environment.path / _CONTENTS).unlink(missing_ok=True)
            _uv(*install, "--", *requirements)
    environment.record(wanted)


def _uv(*args: str) -> None:
    env = dict(os.environ)
    settings = index_settings.load()  # uv does not read pip's settings by itself.
    if settings.index and not any(map(env.get, _UV_INDEX_VARIABLES)):
        env["UV_DEFAULT_INDEX"] = settings.index
    if settings.certificates and Path(settings.certificates).is_file():
        env.setdefault("SSL_CERT_FILE", settings.certificates)
    if settings.proxy:
        env |= {"HTTP_PROXY": settings.proxy, "HTTPS_PROXY": settings.proxy}
    try:
        process.run([uv.find_uv_bin(), "--quiet", *args], env=env, cwd=storage.cache())
    except CommandFailed as failure:
        raise ForkError(
            console.redact(f"uv could not set up the environment:{failure.tail}"),
            "Check the network, the free disk space and any `--with`, and try again.",
        ) from None
