"""One environment in which either wheel is tested, so that nothing else differs between them."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

from vllm_fork import bundled, scratch, storage
from vllm_fork.build import required, spliceability
from vllm_fork.build.installer.install import normalize
from vllm_fork.filetree import read_folder
from vllm_fork.gate import isolation, models
from vllm_fork.gate.conditions import Conditions, digest_own_tests
from vllm_fork.gate.runner import OWN, PATCHED, UPSTREAM, Runner
from vllm_fork.gate.settings import GateSettings
from vllm_fork.gate.verdict import Hardware
from vllm_fork.package_index.artifact import Artifact
from vllm_fork.patchset.config import VLLM
from vllm_fork.run import environment, launch
from vllm_fork.run.environment import Contents, Environment
from vllm_fork.series import stack
from vllm_fork.series.stack import Stack

# Any other variable could change a result, or be a secret.
_PASSED_ON = re.compile(r"PATH|HOME|VIRTUAL_ENV|PYTHONPATH|LD_LIBRARY_PATH|CC|CXX|(CUDA|NVIDIA)_.*")


@dataclass
class Harness:
    """The source, settings and hardware with which both wheels are tested."""

    root: Path
    applied: Stack
    settings: GateSettings
    gpus: list[str]
    official: Artifact
    packages: list[Artifact]
    """The official wheels of the other packages that are patched."""
    workers: int
    is_confined: bool
    snapshots: dict[str, Path] | None = None

    @cached_property
    def trees(self) -> dict[str, str]:
        """Each suite's source without the package, so that `import vllm` finds the wheel."""
        repository, trees = self.applied.repository, {}
        for suite, commit in (UPSTREAM, self.applied.pin.commit), (PATCHED, self.applied.tip):
            records = repository.run("ls-tree", "-z", commit).split(b"\0")[:-1]
            names = (record.partition(b"\t")[2].decode(errors="replace") for record in records)
            kept = (
                r
                for r, n in zip(records, names, strict=True)
                if not spliceability.is_shipped(f"{n}/")
            )
            trees[suite] = repository.text("mktree", "-z", stdin=b"".join(r + b"\0" for r in kept))
        return trees

    @property
    def _ours(self) -> list[str]:
        return [VLLM, *(package.project for package in self.packages)]

    @property
    def hardware(self) -> Hardware:
        found = re.search(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return Hardware(self.gpus, found[1] if found else platform.machine())

    def fetch_official_wheels(self) -> list[Path]:
        """Return vLLM's, and each package's unless only a patch lets vLLM use that release."""
        stock = required.in_source(self.applied.repository, self.applied.pin.commit)
        allowed = [
            package
            for package in self.packages
            if package.project not in stock
            or required.allows(stock[package.project], package.version)
        ]
        return [artifact.ensure_downloaded() for artifact in (self.official, *allowed)]

    @contextmanager
    def install(self, wheels: Sequence[Path], version: str) -> Iterator[Environment]:
        """Yield an environment that holds these very files, vLLM's first, and fetch the models."""
        extras = frozenset(self.settings.requirements)
        wanted = Contents(version, extras, storage.sha256_of(wheels[0]))
        family = launch.family(self.official.sha256, self.packages)
        with environment.reserve(family, wanted, lambda _: wheels, verify=True) as venv:
            if self.snapshots is None:
                self.snapshots = models.fetch(venv, self.settings)
            yield venv

    def conditions(self, venv: Environment) -> Conditions:
        """Return all that results depend on, apart from our wheel."""
        installed = sorted(path.name for path in venv.site_packages.glob("*.dist-info"))
        surroundings = (
            self.official.sha256,
            sys.version,
            [name for name in installed if normalize(name.partition("-")[0]) not in self._ours]
            + [package.sha256 for package in self.packages],
            self.hardware,
            self.is_confined,
            {name: path.name for name, path in (self.snapshots or {}).items()},
            sorted((k, v) for k, v in _variables(venv).items() if k not in ("PATH", "VIRTUAL_ENV")),
            [read_folder(folder) for folder in (isolation.INSIDE, bundled.TESTBED)],
        )
        suites = self.trees | {OWN: digest_own_tests(self.root, self.settings.own)}
        return Conditions(storage.key(surroundings), suites, list(self.settings.excluded))

    @contextmanager
    def start_runner(self, venv: Environment, suites: set[str], logs: Path) -> Iterator[Runner]:
        """Check out the suites in a scratch folder, and yield a runner for them."""
        with scratch.folder() as folder:
            roots = {OWN: self.root}
            with stack.scratch_index(self.applied.repository) as index:
                for suite, tree in self.trees.items():
                    if suite in suites:
                        index.check_out(tree, roots.setdefault(suite, folder / suite))
            models.link_into_cache(self.snapshots or {}, folder / "cache" / "huggingface" / "hub")
            (folder / "home").mkdir()
            bytecode = _prepare_bytecode(venv, folder.parent, self._ours)
            env = launch.prepare_variables(
                venv, self.applied.pin, bool(self.gpus), _variables(venv)
            ) | {
                "HF_HUB_OFFLINE": "1",
                "LC_ALL": "C.UTF-8",
                "PYTHONHASHSEED": "0",  # Or the ids of tests made from a set would differ.
                "XDG_CACHE_HOME": f"{folder}/cache",
                "XDG_CONFIG_HOME": f"{folder}/config",
            }
            if self.is_confined:
                env |= {"HOME": f"{folder}/home", "PYTHONPYCACHEPREFIX": str(bytecode)}
            yield Runner(
                python=venv.python,
                env=env if self.gpus else env | {"OMP_NUM_THREADS": "1"},
                roots=roots,
                logs=logs,
                timeout=self.settings.timeout,
                workers=self.workers,
                excluded=list(self.settings.excluded),
                on_cpu=not self.gpus,
                writable=[folder, bytecode] if self.is_confined else None,
            )


def _prepare_bytecode(venv: Environment, tmp: Path, names: list[str]) -> Path:
    """Return where tests keep bytecode, since the environment is read-only to them.

    It lasts, so that torch is compiled once. That of the wheel and of earlier checkouts goes:
    Python tells two sources apart only by their size and the second in which they were written.
    """
    prefix = venv.path / "gate-bytecode"
    prefix.mkdir(exist_ok=True)
    site = prefix / venv.site_packages.relative_to(os.sep)
    stale = list((prefix / tmp.relative_to(os.sep)).glob(f"{scratch.PREFIX}????????"))
    for name in names:
        for wheel in metadata.distributions(name=name, path=[str(venv.site_packages)]):
            stale += [site / top for top in {file.parts[0] for file in wheel.files or []} - {".."}]
    for path in stale:
        shutil.rmtree(path, ignore_errors=True)  # Another gate may be writing there.
    return prefix


def _variables(venv: Environment) -> dict[str, str]:
    return {name: value for name, value in venv.variables().items() if _PASSED_ON.fullmatch(name)}
