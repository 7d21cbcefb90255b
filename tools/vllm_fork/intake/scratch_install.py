"""A throwaway virtual environment with vLLM in it, for a script to edit."""

import importlib.util
import os
import re
import shutil
import stat
import sys
import sysconfig
import venv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import console
from vllm_fork.build.official import OfficialWheel
from vllm_fork.filetree import File
from vllm_fork.intake import edited_package
from vllm_fork.intake.distributions import Distribution, Owners
from vllm_fork.package_index import uv

_SITECUSTOMIZE = Path(__file__).with_name("inside") / "sitecustomize.py"
# Only where a word or a string starts, so that "$VENV"/lib/python3.12/site-packages is left alone.
WORD_START = r"""(?P<lead>(?<!\+)(^|[\s=:,(\[<>`]|:-)([rfb]?["']+)?)"""
SITE_NAMES = ("site-packages", "dist-packages")
_SITE_PACKAGES = re.compile(
    rf"(?m){WORD_START}"
    r"(~|\$HOME|\$\{HOME\})?/([\w.*+-]+/)+(site|dist)-packages\b"
)
# The real one would reset PATH, and so lead back to the system's Python.
_SUDO = b"""#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
exec env "$@"
"""
# These lead to another install, or to a cache that a script cannot write to.
_LEADS_OUTSIDE = re.compile(
    r"XDG_(CACHE|DATA|STATE)_HOME|(PIP|UV|TRITON)_CACHE_DIR|VLLM_CACHE_ROOT|TE?MP$"
    r"|PYTHON(HOME|STARTUP|SAFEPATH|PYCACHEPREFIX)|CONDA_.*|PIP_(TARGET|PREFIX|ROOT|USER|PYTHON)"
    r"|UV_(PYTHON|SYSTEM_PYTHON|PROJECT_ENVIRONMENT)"
)


@dataclass(frozen=True)
class Stamp:
    """What changes when a file is written to or replaced."""

    executable: bool
    size: int
    inode: int
    changed_at: int

    @classmethod
    def of(cls, file: Path) -> "Stamp":
        facts = file.stat()
        return cls(
            bool(facts.st_mode & stat.S_IXUSR), facts.st_size, facts.st_ino, facts.st_ctime_ns
        )


@dataclass(frozen=True)
class Change:
    """A file before and after. None is one that is not there."""

    before: Stamp | None
    after: Stamp | None


Changes = dict[str, Change]
"""By the path in site-packages."""


class Snapshot:
    """A site-packages as it was when this was made."""

    def __init__(self, site_packages: Path) -> None:
        self._folder = site_packages
        self._owners = Owners(site_packages)
        self._stamps = _stamp_files(site_packages)

    def changes(self) -> dict[Distribution | None, Changes]:
        """Return what has changed since, by distribution. None has the files that are nobody's."""
        before, after = self._stamps, _stamp_files(self._folder)
        changed = sorted({path for path, _ in before.items() ^ after.items()})
        return {
            owner: {path: Change(before.get(path), after.get(path)) for path in paths}
            for owner, paths in self._owners.group(changed).items()
        }


@dataclass(frozen=True)
class ScratchInstall:
    folder: Path

    @property
    def prefix(self) -> Path:
        return self.folder / "venv"

    @property
    def tmp(self) -> Path:
        return self.folder / "tmp"

    @property
    def python(self) -> Path:
        return self.prefix / "bin" / "python"

    @property
    def site_packages(self) -> Path:
        return Path(sysconfig.get_path("purelib", "venv", {"base": str(self.prefix)}))

    def create(self, wheels: Sequence[tuple[OfficialWheel, Mapping[str, File | None]]]) -> None:
        """Install each wheel without its dependencies, and put our files over it.

        The version stays the official one, which scripts often check.
        """
        venv.create(self.prefix, symlinks=True)
        (self.folder / "home").mkdir()
        self.tmp.mkdir()
        for wheel, patched in wheels:
            for name in wheel.members.keys() - patched.keys():
                extracted = wheel.archive.extract(name, self.site_packages)
                if wheel.is_executable(name):
                    os.chmod(extracted, 0o755)
            for name, file in patched.items():
                if file is not None:
                    _write(self.site_packages / name, file)
        shutil.copy(_SITECUSTOMIZE, self.site_packages)
        tops = {name.partition("/")[0] for wheel, _ in wheels for name in wheel.members}
        (self.site_packages / "sitecustomize.txt").write_text("\n".join(tops), encoding="utf-8")
        self._provide_pip()
        _write(self.python.with_name("sudo"), File(_SUDO, executable=True))

    def install(self, requirements: Sequence[str], version: str) -> None:
        """Install packages beside vLLM. `vllm` is there already, so it brings its dependencies."""
        constraints = self.folder / "constraints.txt"
        constraints.write_text(f"vllm=={version}\n")
        # A script that edited a hard link would edit uv's cache, and every install made from it.
        options = ("--link-mode=copy", f"--constraints={constraints}", f"--python={self.python}")
        located = [
            os.path.abspath(r) if "/" in r and os.path.exists(r) else r for r in requirements
        ]
        with console.progress(f"Installing {', '.join(requirements)}"):
            uv.run("pip", "install", *options, "--", *located)

    def redirect(self, text: str) -> str:
        """Return text in which each absolute path of a site-packages is this one's."""
        return _SITE_PACKAGES.sub(lambda match: match["lead"] + str(self.site_packages), text)

    def variables(self) -> dict[str, str]:
        """Return this process's variables, with nothing in them that leads to another vLLM."""
        env = {n: self.redirect(v) for n, v in os.environ.items() if not _LEADS_OUTSIDE.match(n)}
        home = self.folder / "home"
        env.setdefault("XDG_CONFIG_HOME", str(Path.home() / ".config"))
        env.setdefault("NETRC", str(Path.home() / ".netrc"))
        return env | {
            "HOME": str(home),
            "TMPDIR": str(self.tmp),
            "PATH": os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)]),
            "PYTHONPATH": str(self.site_packages),
            "PYTHONNOUSERSITE": "1",
            "PYTHONUSERBASE": str(home / ".local"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "VIRTUAL_ENV": str(self.prefix),
            "VLLM_NO_USAGE_STATS": "1",
            "GIT_CEILING_DIRECTORIES": str(self.folder),
            "GIT_OPTIONAL_LOCKS": "0",
        }

    def _provide_pip(self) -> None:
        """The `pip` on the user's PATH belongs to a real install. This one costs no download."""
        wheels = bundled_pip()
        (self.site_packages / "pip.pth").write_text("".join(f"{wheel}\n" for wheel in wheels))
        launcher = File(b'#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n', executable=True)
        for name in "pip", "pip3", f"pip3.{sys.version_info.minor}":
            _write(self.python.with_name(name), launcher)


def _stamp_files(folder: Path) -> dict[str, Stamp]:
    return {name: Stamp.of(file) for name, file in edited_package.list_files(folder).items()}


def bundled_pip() -> list[Path]:
    """Return the wheel that `ensurepip` would install, if this Python has it."""
    folders = [sysconfig.get_config_var("WHEEL_PKG_DIR")]
    if (spec := importlib.util.find_spec("ensurepip")) and spec.origin:
        folders.append(Path(spec.origin).with_name("_bundled"))
    return [wheel for folder in folders if folder for wheel in Path(folder).glob("pip-*.whl")][:1]


def _write(path: Path, file: File) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(file.content)
    path.chmod(0o755 if file.executable else 0o644)
