"""The torch that a build compiles against: the user's own, or one that the build installs."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from vllm_fork import process
from vllm_fork.errors import ForkError
from vllm_fork.process import CommandFailed

# Importing torch would take seconds, and `version.py` has all that we need.
_DESCRIBE = """
import importlib.util, json, os, runpy, sys, sysconfig
spec = importlib.util.find_spec("torch")
if not (spec and spec.origin):
    sys.exit("torch is not installed there")
package = os.path.dirname(spec.origin)
facts = runpy.run_path(os.path.join(package, "version.py"))
folders = [os.path.dirname(package), *(p for p in sys.path if p.endswith("-packages"))]
print(json.dumps([
    facts["__version__"], facts.get("cuda"), facts.get("git_version"),
    list(dict.fromkeys(folders)), sysconfig.get_path("include"),
]))
"""


@dataclass(frozen=True)
class Torch:
    """An installed torch."""

    python: Path
    version: str
    cuda: str | None
    commit: str | None
    folders: list[str]
    """Where its Python finds it and its dependencies."""
    python_headers: str

    def __str__(self) -> str:
        return f"torch {self.version} ({self.commit}) for CUDA {self.cuda}"

    def mismatches(self, requirements: Iterable[str], cuda_major: str | None) -> list[str]:
        """Return the ways in which it is not the torch of a wheel with these requirements."""
        problems = []
        for wanted in map(Requirement, requirements):
            applies = wanted.name == "torch" and (not wanted.marker or wanted.marker.evaluate())
            if applies and not wanted.specifier.contains(self.version, prereleases=True):
                problems.append(f"the wheel is for torch{wanted.specifier}, not {self.version}")
        if cuda_major and str(self.cuda).partition(".")[0] != cuda_major:
            its = f"for CUDA {self.cuda}" if self.cuda else "not for CUDA"
            problems.append(f"nvcc is of CUDA {cuda_major}, but torch {self.version} is {its}")
        return problems


def find(environment: Path) -> Torch:
    """Return the torch of a Python, or of a virtual environment."""
    python = environment.absolute()
    if python.is_dir():
        python /= "bin/python"
    remedy = "--torch takes a Python or a virtual environment in which torch is installed."
    try:
        answer = process.run([python, "-c", _DESCRIBE], cwd=Path("/"))
        return Torch(python, *json.loads(answer.strip().rpartition(b"\n")[2]))
    except CommandFailed as failure:
        raise ForkError(f"{python} has no torch to build against:{failure.tail}", remedy) from None
    except (ForkError, OSError, ValueError, TypeError):
        raise ForkError(f"{python} is not a Python.", remedy) from None
