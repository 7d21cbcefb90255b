"""A folder in the cache with the patched tree, the build's tools, its objects and its log."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from vllm_fork import console, process, storage
from vllm_fork.build.declarations import PYPROJECT
from vllm_fork.build.source.pytorch import Torch
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.package_index import uv
from vllm_fork.process import Command, CommandFailed
from vllm_fork.series.stack import Stack
from vllm_fork.text import encode, parse_toml

# These would make upstream's build take binaries from elsewhere, or git look elsewhere.
_WITHHELD = ("VLLM_USE_PRECOMPILED", "VLLM_PRECOMPILED", "GIT_DIR", "GIT_INDEX", "GIT_WORK")


@dataclass(frozen=True)
class BuildDir:
    """The folder of one build from source."""

    folder: Path
    applied: Stack
    variables: Mapping[str, str]

    @property
    def tree(self) -> Path:
        return self.folder / "tree"

    @property
    def python(self) -> Path:
        return self.folder / "tools" / "bin" / "python"

    @property
    def log(self) -> Path:
        return self.folder / "build.log"

    def install(self, only: tuple[str, ...] = ("",), torch: Torch | None = None) -> None:
        """Install the build requirements that start with any of `only`.

        The user's `torch` is put on the tools' path instead, and nothing is installed beside it.
        """
        needed = [r for r in requirements(self.applied) if r.startswith(only)]
        if torch:
            needed = [r for r in needed if Requirement(r).name != "torch"]
        with console.progress("Installing the build's tools"):
            tools, python = self.python.parents[1], torch.python if torch else sys.executable
            uv.run("venv", "--no-project", "--allow-existing", "-p", str(python), str(tools))
            if needed:
                uv.run("pip", "install", "--python", str(self.python), "--", *needed)
        if torch:
            for packages in tools.glob("lib/*/site-packages"):
                storage.write(packages / "torch.pth", encode("\n".join(torch.folders)))

    def run(self, title: str, command: Command, extra: Mapping[str, str] | None = None) -> None:
        """Run a step of the build in the patched tree, with progress and a log."""
        env = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
        first = [str(self.python.parent)]
        if cuda := self.variables.get("CUDA_HOME"):
            first.append(f"{cuda}/bin")  # Torch's CMake takes the first nvcc that it finds.
        env |= {
            "CCACHE_BASEDIR": str(self.folder),
            "CCACHE_NOHASHDIR": "1",
            "NINJA_STATUS": "[%f/%t] ",
            "PATH": os.pathsep.join([*first, env.get("PATH", os.defpath)]),
            "PYTHONUNBUFFERED": "1",
        }
        env |= {**self.variables, **(extra or {})}
        try:
            with console.progress(title, 100) as advance:
                shown = 0
                for line in process.run_logged(command, env=env, cwd=self.tree, log=self.log):
                    if step := re.match(r"\[(\d+)/(\d+)\] (Building|Linking) ", line):
                        percent = max(shown, 100 * int(step[1]) // int(step[2]))
                        advance(percent - shown)
                        shown = percent
        except CommandFailed as failure:
            raise ForkError(
                f"The build failed:{_errors(self.log) or failure.tail}",
                f"Its whole log is {self.log}.",
            ) from None


def requirements(applied: Stack) -> list[str]:
    """Return the build requirements of the patched `pyproject.toml`."""
    project = parse_toml(applied.read(PYPROJECT)[1] or b"", f"The patched {PYPROJECT}")
    return list(project["build-system"]["requires"])


@contextmanager
def open_build_dir(applied: Stack, mode: str, variables: Mapping[str, str]) -> Iterator[BuildDir]:
    """Lock the build's folder and check out the patched tree in it.

    Files that did not change keep their times, so that only what changed is compiled again.
    """
    key = storage.key(applied.pin.commit, mode, sorted(variables.items()), sys.version)
    directory = BuildDir(storage.cache("source-builds", key), applied, variables)
    with storage.locked(directory.folder):
        directory.log.write_bytes(b"")
        console.say(f"The build's log is {directory.log}")
        # A real repository, since setuptools-scm packages the files that git tracks.
        checkout = Repository(directory.tree / ".git", directory.tree)
        checkout.create()
        (checkout.git_dir / "index.lock").unlink(missing_ok=True)
        checkout.copy_from(applied.repository, f"+{applied.tip}:refs/built")
        checkout.run("checkout", "--quiet", "--force", "--detach", applied.tip)
        checkout.run("clean", "-qxdf", "--exclude=/build/temp*", "--exclude=/.deps")
        # CMake would remember that it has generated the kernels that were just cleaned away,
        # and link without them. Ninja keeps the objects all the same.
        for settings in (
            *directory.folder.glob("*/CMakeCache.txt"),
            *directory.tree.glob("build/*/CMakeCache.txt"),
        ):
            settings.unlink()
        yield directory


def _errors(log: Path) -> str:
    """With many jobs, the compiler's complaint is far from the end."""
    pattern = r"(?m)^.*(?:\berror:|\berror \w+:|CMake Error.*\n.*\n?|No space left).*"
    errors = re.findall(pattern, log.read_text(errors="replace"))
    return "".join(f"\n  {line}" for line in "\n".join(errors[:8]).splitlines())
