"""A fork on disk, and a consistent snapshot of its patchset."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from vllm_fork import bundled, console, storage
from vllm_fork.errors import ForkError
from vllm_fork.filetree import File, read_at_most, read_folder
from vllm_fork.git import Repository
from vllm_fork.patchset import config, pending, series
from vllm_fork.patchset.config import Config, Pin
from vllm_fork.patchset.series import Series
from vllm_fork.text import encode

CONFIG = "fork.toml"
GATE = "gate.toml"
RESOLUTIONS = "resolutions"
LOCAL_STATE = ".vllm-fork"

_LONGEST_QUALIFIER = 40  # A label on GitHub has at most 50 characters.


@dataclass(frozen=True)
class Patchset:
    config: Config
    series: dict[str, Series]
    overlay: dict[str, File]
    files: dict[str, File]
    """All of the above as they are stored, by path within `patchset/`."""

    @property
    def patched_packages(self) -> list[Pin]:
        """The pins of the packages beside vLLM that get a wheel."""
        pins = self.config.pins.values()
        return [pin for pin in pins if pin.is_package and self.series[pin.name].patches]


@dataclass(frozen=True)
class Fork:
    root: Path
    patchset: Path
    new_pins: dict[str, Pin] = field(default_factory=dict, compare=False)
    """Packages whose series a command is starting. Until it lands, each reads as an empty one."""

    def including(self, pins: Iterable[Pin]) -> "Fork":
        """Return the fork with a series for each of these packages that has none."""
        known = self.config().pins
        new = {pin.name: pin for pin in pins if pin.is_package and pin.name not in known}
        return replace(self, new_pins=self.new_pins | new) if new else self

    @classmethod
    def find(cls, start: Path) -> "Fork":
        """Return the fork at or above `start`, or raise."""
        if fork := cls._at_or_above(start):
            return fork
        raise ForkError(
            f"There is no fork at or above {start}: no folder has patchset/{CONFIG}.",
            "Run this in a clone of the fork, or name one with `vllm-fork -C DIR`.",
        )

    @classmethod
    def find_or_bundled(cls, start: Path, quiet: bool = False) -> "Fork":
        """Return the fork at or above `start`, or else the toolkit's own patchset."""
        if fork := cls._at_or_above(start):
            return fork
        if (start / "patchset").is_dir():
            raise ForkError(f"{start / 'patchset' / CONFIG} is missing.", "Restore it.")
        if not quiet:
            console.say("No fork here: using the patchset that is packaged with vllm-fork.")
        return cls(start, bundled.PATCHSET)

    @classmethod
    def _at_or_above(cls, start: Path) -> "Fork | None":
        for folder in (start, *start.parents):
            if (folder / "patchset" / CONFIG).is_file():
                return cls(folder, folder / "patchset")
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the fork, and finish or discard any change that was cut short."""
        if self.patchset.parent == self.root:
            storage.note_fork(self.root)
        with storage.locked_folder(self.patchset):
            pending.recover(self.patchset)
            self._ignore_local_state()
            yield

    @cached_property
    def repository(self) -> Repository | None:
        """The fork's own repository, or else a larger one that has it and does not ignore it."""
        if repository := Repository.of(self.root):
            return repository
        larger = Repository.enclosing(self.root)
        if larger is None or larger.ignores(f"{self._path_in(larger)}/patchset/{CONFIG}"):
            return None
        return larger

    @property
    def subfolder(self) -> str:
        """The fork's path in a larger repository. It is empty for any other fork."""
        if self.repository is None or self.repository.work_tree == self.root:
            return ""
        return self._path_in(self.repository)

    def in_repository(self, path: str) -> str:
        """Return a path of the fork as its repository names it."""
        return f"{self.subfolder}/{path}" if self.subfolder else path

    def qualify(self, name: str) -> str:
        """Return the name of a tag, branch, label or workflow that is this fork's alone."""
        if not self.subfolder:
            return name
        qualifier = re.sub(r"[^A-Za-z0-9_]+", "-", self.subfolder).strip("-")
        if not 0 < len(qualifier) <= _LONGEST_QUALIFIER or not self.subfolder.isascii():
            qualifier = f"{qualifier[-30:]}-{storage.key(self.subfolder)[:8]}".strip("-")
        return f"{qualifier}-{name}"

    @cached_property
    def state(self) -> Path:
        """The folder of this clone's own state: if possible, where `git clean` cannot reach it."""
        local = self.root / LOCAL_STATE
        if self.repository is None or (self.subfolder and local.is_dir()):
            return local
        if self.subfolder:
            return self.repository.git_dir / "vllm-forks" / quote(encode(self.subfolder), safe="")
        return self.repository.git_dir / "vllm-fork"

    def _path_in(self, repository: Repository) -> str:
        assert repository.work_tree is not None
        return self.root.relative_to(repository.work_tree).as_posix()

    def _ignore_local_state(self) -> None:
        file = self.root / LOCAL_STATE / ".gitignore"
        if file.parent.is_dir() and not file.exists():
            with suppress(OSError):  # The fork may be read-only.
                file.write_bytes(b"*\n")

    @property
    def dist(self) -> Path:
        return self.root / "dist"

    @property
    def rebase_record(self) -> Path:
        return self.state / "rebase.json"

    def require_no_rebase(self) -> None:
        if self.rebase_record.exists():
            raise ForkError(
                "A rebase is under way.",
                "End it with `vllm-fork rebase --continue`, `--skip`, `--park` or `--abort`.",
            )

    def pin(self, name: str) -> Pin:
        pins = self.config().pins
        if name not in pins:
            raise ForkError(f"There is no series named {name}. This fork has: {', '.join(pins)}.")
        return pins[name]

    def config(self) -> Config:
        raw = read_at_most(self.patchset / CONFIG)
        return self._with_new_pins(config.parse(raw, f"patchset/{CONFIG}"))

    def _with_new_pins(self, stored: Config) -> Config:
        new = {name: pin for name, pin in self.new_pins.items() if name not in stored.pins}
        return replace(stored, pins=stored.pins | new)

    def series(self, name: str) -> Series:
        if name in self.new_pins and not (self.patchset / name / series.LISTING).exists():
            return Series(name, b"", [])
        return series.load(self.patchset / name)

    def load(self) -> Patchset:
        """Read the whole patchset under the lock."""
        with self.locked():
            raw = read_at_most(self.patchset / CONFIG)
            settings = self._with_new_pins(config.parse(raw, f"patchset/{CONFIG}"))
            for listing in self.patchset.glob(f"*/{series.LISTING}"):
                if (name := listing.parent.name) not in (*settings.pins, config.OVERLAY):
                    raise ForkError(
                        f"patchset/{name} is a series, but {CONFIG} has no [pins.{name}].",
                        "Add the pin, or remove the folder.",
                    )
            every = {name: self.series(name) for name in settings.pins}
            overlay = read_folder(self.patchset / config.OVERLAY)
        files = {CONFIG: File(raw)} | {f"{config.OVERLAY}/{p}": file for p, file in overlay.items()}
        for name, one in every.items():
            files |= {f"{name}/{path}": File(raw) for path, raw in one.files.items()}
        return Patchset(settings, every, overlay, files)
