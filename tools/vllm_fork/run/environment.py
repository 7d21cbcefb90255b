"""Cached virtual environments that hold vLLM.

A command holds a shared lock on its environment for as long as it runs, and changing one needs
an exclusive lock. So vLLM is changed in place when nothing is using the environment, and goes into
a second one when something is.
"""

import fcntl
import itertools
import os
import sys
import sysconfig
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_fork import console, records, storage
from vllm_fork.build.splice import Splice
from vllm_fork.package_index import uv
from vllm_fork.run import update

_CONTENTS = "vllm-fork.json"


@dataclass(frozen=True)
class Contents:
    """What an environment holds, or what a command needs it to hold."""

    version: str
    extras: frozenset[str]
    sha256: str | None = None
    """Of the wheel, if uv installed one. A request without it asks for the regular wheel."""
    is_regular: bool = False
    """Whether the files are known to be the official ones, or what `build` gives that version."""

    def has_wheel_of(self, wanted: "Contents") -> bool:
        if wanted.sha256:
            return self.sha256 == wanted.sha256
        return self.is_regular and self.version == wanted.version

    def satisfies(self, wanted: "Contents") -> bool:
        return self.has_wheel_of(wanted) and self.extras >= wanted.extras


@dataclass(frozen=True)
class Environment:
    path: Path

    @property
    def python(self) -> Path:
        return self.path / "bin" / "python"

    @property
    def lock_file(self) -> Path:
        return self.path.with_suffix(".lock")

    @property
    def site_packages(self) -> Path:
        return Path(sysconfig.get_path("purelib", "venv", {"base": str(self.path)}))

    @property
    def contents(self) -> Contents | None:
        """What is installed, or None unless the last installation ran to its end."""
        return records.read_cached(self.path / _CONTENTS, Contents)

    def record(self, contents: Contents) -> None:
        records.write(self.path / _CONTENTS, contents)

    def has_files_of(self, wheel: Path) -> bool:
        """Return whether every file of the wheel's packages is installed and unedited."""
        with zipfile.ZipFile(wheel) as archive:
            members = archive.infolist()
        for member in members:
            if member.is_dir() or member.filename.split("/")[0].endswith((".dist-info", ".data")):
                continue
            file = self.site_packages / member.filename
            if not file.is_file() or zlib.crc32(file.read_bytes()) != member.CRC:
                return False
        return True

    def variables(self) -> dict[str, str]:
        """Return this process's variables, with the environment activated."""
        env = dict(os.environ)
        env.pop("PYTHONHOME", None)
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every vLLM process would recompile torch.
        path = os.pathsep.join([str(self.python.parent), env.get("PATH", os.defpath)])
        return env | {"PATH": path, "VIRTUAL_ENV": str(self.path)}


@contextmanager
def reserve(
    family: str,
    wanted: Contents,
    wheels: Callable[[Path], Sequence[Path]],
    verify: bool = False,
    splices: Callable[[], Sequence[Splice]] | None = None,
) -> Iterator[Environment]:
    """Yield an environment that has `wanted`. A command that replaces this process keeps it.

    Environments of one `family` can stand in for each other. `wheels` is given a scratch folder
    and returns the files to install, vLLM's first. With `verify`, an installed wheel counts only if
    none of its files has been edited. `splices` returns what the regular wheels would hold, so that
    an environment can get just the files that differ.
    """
    folder = storage.cache("environments") / storage.key(family, sys.base_prefix, sys.version)
    with storage.locked(folder):
        folder.mkdir(exist_ok=True)
        environment = None if verify else _find(folder, wanted)
        if environment is None and splices:
            environment = _update(folder, wanted, splices())
        if environment is None:
            with tempfile.TemporaryDirectory(prefix="wheel-", dir=folder) as scratch:
                environment = _provide(folder, wanted, wheels(Path(scratch)), verify)
        storage.hold(environment.path)
        lock = _lock(environment, fcntl.LOCK_SH)
    try:
        yield environment
    finally:
        os.close(lock)


def _update(folder: Path, wanted: Contents, splices: Sequence[Splice]) -> Environment | None:
    """Return an environment that has the files of `splices`, or None if that takes a wheel."""
    for environment in _existing(folder):
        contents = environment.contents
        # The gate knows its wheel only by checksum, and that may be this very one.
        if contents and contents.version == wanted.version and not contents.is_regular:
            files = update.plan(environment.site_packages, environment.python, splices, False)
            environment.record(replace(contents, is_regular=files == {}))
    if ready := _find(folder, wanted):
        return ready
    environment, lock = _lock_idle(folder, wanted)
    try:
        if not _swap_files(environment, wanted, splices):
            return None
        _add_extras(environment, wanted.extras)
    finally:
        os.close(lock)
    return environment


def _swap_files(environment: Environment, wanted: Contents, splices: Sequence[Splice]) -> bool:
    """Give an environment the files of `splices`, and return whether that could be done."""
    before = environment.contents
    if before is None:
        return False
    if before.has_wheel_of(wanted):
        return True
    files = update.plan(environment.site_packages, environment.python, splices, before.is_regular)
    if files is None:
        return False
    console.say(f"Updating the environment to vllm {wanted.version}")
    environment.record(Contents(before.version, before.extras))  # No request matches this.
    update.commit(environment.site_packages, files)
    environment.record(Contents(wanted.version, before.extras, is_regular=True))
    return True


def _provide(folder: Path, wanted: Contents, wheels: Sequence[Path], verify: bool) -> Environment:
    """Return an environment that has the bytes of `wheels`, installing them if none does."""
    if wanted.sha256 is None:
        wanted = replace(wanted, sha256=storage.sha256_of(wheels[0]), is_regular=True)
    for each in _existing(folder):
        contents = each.contents
        if contents is None or not contents.has_wheel_of(wanted):
            continue
        if verify and not all(map(each.has_files_of, wheels)):
            each.record(replace(contents, sha256=None, is_regular=False))
        elif wanted.is_regular:
            each.record(replace(contents, is_regular=True))
    if found := _find(folder, wanted):
        return found
    environment, lock = _lock_idle(folder, wanted)
    try:
        _install(environment, wanted, wheels)
    finally:
        os.close(lock)
    return environment


def _existing(folder: Path) -> list[Environment]:
    return [Environment(path) for path in sorted(folder.glob("[0-9]*/"))]


def _find(folder: Path, wanted: Contents) -> Environment | None:
    for each in _existing(folder):
        if each.contents and each.contents.satisfies(wanted):
            return each
    return None


def _lock_idle(folder: Path, wanted: Contents) -> tuple[Environment, int]:
    """Lock an environment that nothing is using, or a new one.

    One that has the wheel and lacks only extras is best. After it comes the last, so that
    short-lived wheels take turns in one environment and leave the first as it is.
    """
    existing = _existing(folder)
    same_wheel = [e for e in existing if e.contents and e.contents.has_wheel_of(wanted)]
    numbered = (Environment(folder / str(number)) for number in itertools.count())
    candidates = itertools.chain(same_wheel, reversed(existing), numbered)
    while True:
        environment = next(candidates)
        with suppress(BlockingIOError):
            return environment, _lock(environment, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _lock(environment: Environment, operation: int) -> int:
    descriptor = storage.open_lock(environment.lock_file, operation)
    os.set_inheritable(descriptor, True)
    return descriptor


def _install(environment: Environment, wanted: Contents, wheels: Sequence[Path]) -> None:
    before = environment.contents
    if before and before.has_wheel_of(wanted):
        _add_extras(environment, wanted.extras)
        return
    options = []
    if before:
        title = f"Swapping in vllm {wanted.version}"
        update.recover(environment.site_packages)
        options += [f"--reinstall-package={wheel.name.partition('-')[0]}" for wheel in wheels]
        if before.extras >= wanted.extras:
            options.append("--no-cache")  # uv would keep half a gigabyte for each wheel.
    else:
        title = f"Installing vllm {wanted.version} and its dependencies (several GB, once)"
        storage.remove(environment.path)
        uv.run("venv", "--no-project", "--python", sys.executable, str(environment.path))
    with console.progress(title):
        _run_uv(environment, wanted, list(map(str, wheels)), options)


def _add_extras(environment: Environment, extras: frozenset[str]) -> None:
    """Install any of `extras` that the environment lacks, and keep its vLLM."""
    before = environment.contents
    assert before is not None
    if missing := sorted(extras - before.extras):
        with console.progress(f"Installing {', '.join(missing)}"):
            _run_uv(environment, replace(before, extras=extras), [f"vllm=={before.version}"], [])


def _run_uv(
    environment: Environment, wanted: Contents, vllm: list[str], options: list[str]
) -> None:
    before = environment.contents
    install = ["pip", "install", "--python", str(environment.python), *options]
    requirements = ["--", *vllm, *sorted(wanted.extras)]
    if before and wanted.extras - before.extras:  # A typo must not cost the environment.
        uv.run(*install, "--dry-run", *requirements)
    (environment.path / _CONTENTS).unlink(missing_ok=True)
    uv.run(*install, *requirements)
    if before and before.extras >= wanted.extras:
        wanted = replace(wanted, extras=before.extras)  # They are still installed.
    environment.record(wanted)
