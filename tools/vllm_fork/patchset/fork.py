"""A fork on disk, and a consistent snapshot of its patchset."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_fork import bundled, console, storage
from vllm_fork.errors import ForkError
from vllm_fork.filetree import File, read_folder
from vllm_fork.git import Repository
from vllm_fork.patchset import config, series, transaction
from vllm_fork.patchset.config import Config, Pin
from vllm_fork.patchset.series import Series

CONFIG = "fork.toml"
GATE = "gate.toml"


@dataclass(frozen=True)
class Patchset:
    config: Config
    series: dict[str, Series]
    overlay: dict[str, File]
    files: dict[str, File]
    """All of the above as they are stored, by path within `patchset/`."""


@dataclass(frozen=True)
class Fork:
    root: Path
    patchset: Path

    @classmethod
    def find(cls, start: Path) -> "Fork":
        """Return the fork at or above `start`, or raise."""
        if found := cls._at_or_above(start):
            return found
        raise ForkError(
            f"There is no fork at or above {start}: no folder has patchset/{CONFIG}.",
            "Run this in a clone of the fork, or name one with `vllm-fork -C DIR`.",
        )

    @classmethod
    def find_or_bundled(cls, start: Path, quiet: bool = False) -> "Fork":
        """Return the fork at or above `start`, or else the toolkit's own patchset."""
        if found := cls._at_or_above(start):
            return found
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
        with storage.locked(self.patchset):
            transaction.recover(self.patchset)
            yield

    @cached_property
    def state(self) -> Path:
        """The folder of this clone's own state, where `git clean` cannot reach it."""
        repository = Repository.of(self.root)
        return repository.git_dir / "vllm-fork" if repository else self.root / ".vllm-fork"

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
                "End it with `vllm-fork rebase --continue`, `--skip` or `--abort`.",
            )

    def pin(self, name: str) -> Pin:
        pins = self.config().pins
        if name not in pins:
            raise ForkError(f"There is no series named {name}. This fork has: {', '.join(pins)}.")
        return pins[name]

    def config(self) -> Config:
        return config.parse((self.patchset / CONFIG).read_bytes(), f"patchset/{CONFIG}")

    def series(self, name: str) -> Series:
        return series.load(self.patchset / name)

    def load(self) -> Patchset:
        """Read the whole patchset under the lock."""
        with self.locked():
            raw = (self.patchset / CONFIG).read_bytes()
            settings = config.parse(raw, f"patchset/{CONFIG}")
            for listing in self.patchset.glob(f"*/{series.LISTING}"):
                if (name := listing.parent.name) not in (*settings.pins, config.OVERLAY):
                    raise ForkError(
                        f"patchset/{name} is a series, but {CONFIG} has no [pins.{name}].",
                        "Add the pin, or remove the folder.",
                    )
            every = {name: self.series(name) for name in settings.pins}
            own = read_folder(self.patchset / config.OVERLAY)
        files = {CONFIG: File(raw)} | {f"{config.OVERLAY}/{p}": file for p, file in own.items()}
        for name, one in every.items():
            files[f"{name}/{series.LISTING}"] = File(one.listing)
            files |= {f"{name}/{patch.name}": File(patch.raw) for patch in one.patches}
        return Patchset(settings, every, own, files)
