"""`work/<series>`: a git repository of its own, in which a series is edited as commits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vllm_fork import console, process, records, storage
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.fork import Fork, Patchset
from vllm_fork.patchset.series import Series
from vllm_fork.series import stack
from vllm_fork.series.stack import Stack
from vllm_fork.sync import store

BRANCH = "series"
BASE = "pin"
_RECORD = "vllm-fork.json"
_OPERATIONS = {
    "rebase-merge": "rebase",
    "rebase-apply/applying": "am",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_LOG": "bisect",
}


@dataclass(frozen=True)
class SyncPoint:
    """The last point at which the workspace and the patchset said the same."""

    format: Literal[1]
    base: str
    head: str
    fingerprint: str

    def covers(self, pin: Pin, series: Series) -> bool:
        """Return whether the pin and the series are still as they were at this point."""
        return (self.base, self.fingerprint) == (pin.commit, series.fingerprint)


@dataclass(frozen=True)
class Workspace:
    name: str
    path: Path

    @classmethod
    def find(cls, fork: Fork, name: str) -> "Workspace | None":
        """Return a series' workspace, or None if it is not open."""
        path = fork.root / "work" / name
        return cls(name, path) if (path / ".git" / _RECORD).is_file() else None

    def __str__(self) -> str:
        return f"work/{self.name}"

    @property
    def repository(self) -> Repository:
        return Repository(self.path / ".git", self.path)

    @property
    def sync_point(self) -> SyncPoint:
        remedy = f"Upgrade vllm-fork, or move {self} away and run `vllm-fork edit {self.name}`."
        return records.read(self.path / ".git" / _RECORD, SyncPoint, remedy)

    def record_sync_point(self, base: str, head: str, fingerprint: str) -> None:
        records.write(self.path / ".git" / _RECORD, SyncPoint(1, base, head, fingerprint))

    def operation(self) -> str | None:
        """Return the git command that has stopped halfway here, if any."""
        started = (c for file, c in _OPERATIONS.items() if (self.path / ".git" / file).exists())
        return next(started, None)

    def unexported(self) -> str | None:
        """Return what kind of work is here and not in the patchset, if any."""
        if operation := self.operation():
            return f"an unfinished git {operation}"
        if self.repository.is_dirty():
            return "uncommitted changes"
        if self.repository.resolve("HEAD") != self.sync_point.head:
            return "commits that are not exported"
        if self.repository.resolve(f"refs/heads/{BRANCH}") not in (None, self.sync_point.head):
            return f"commits on the branch `{BRANCH}` that are not exported"
        return None

    def load(self, applied: Stack, force: bool = False) -> None:
        """Check out `applied`. Other branches, stashes and the reflog stay as they are."""
        base, repository = applied.pin.commit, self.repository
        repository.copy_from(applied.repository, f"+{applied.tip}:refs/vllm-fork/opened")
        with process.uninterrupted():
            mode = "--force" if force else "--no-overwrite-ignore"
            repository.run("checkout", "--quiet", mode, "-B", BRANCH, applied.tip)
            # Tracking the pin makes a bare `git rebase -i` cover exactly the series.
            repository.run("update-ref", f"refs/heads/{BASE}", base)
            repository.run("branch", "--quiet", f"--set-upstream-to={BASE}")
            self.record_sync_point(base, applied.tip, applied.series.fingerprint)


def edit(fork: Fork, name: str) -> Workspace:
    """Open a series, or bring its workspace up to date if that loses nothing."""
    with fork.locked():
        fork.require_no_rebase()
        pin, series = fork.pin(name), fork.series(name)
        if workspace := Workspace.find(fork, name):
            refresh(workspace, pin, series)
            return workspace
        applied = stack.apply(store.ensure(pin), pin, series)
        with console.progress(f"Opening {_title(pin, series)}"):
            return create(fork, applied)


def create(fork: Fork, applied: Stack) -> Workspace:
    """Make the workspace of an applied series."""
    name = applied.pin.name
    path = fork.root / "work" / name
    if path.exists() and any(path.iterdir()):
        raise ForkError(
            f"{path} exists, but `vllm-fork edit` did not make it.", "Move it away first."
        )
    storage.write(path.parent / ".gitignore", b"*\n")  # Or `git add` would record a gitlink.
    with storage.staged(path) as draft:
        new = Workspace(name, draft)
        new.repository.create()
        new.load(applied)
    return Workspace(name, path)


def warn_of_unexported(fork: Fork, patchset: Patchset) -> None:
    if fork.rebase_record.exists():
        console.warn("a rebase is under way, which the wheel will not include.")
        return
    for name in patchset.series:
        if (workspace := Workspace.find(fork, name)) and (work := workspace.unexported()):
            console.warn(
                f"{workspace} has {work}, which the wheel will not include. "
                "Commit there, and run `vllm-fork export`."
            )


def refresh(workspace: Workspace, pin: Pin, series: Series) -> None:
    """Bring a workspace up to date with the patchset, or raise if that would lose work."""
    sync_point, work = workspace.sync_point, workspace.unexported()
    if sync_point.covers(pin, series):
        console.say(f"{workspace} is already open{f', with {work}' if work else ''}.")
        return
    if work:
        raise diverged(workspace, work)
    applied = stack.apply(store.ensure(pin), pin, series)
    with console.progress(f"Updating {workspace} to {_title(pin, series)}"):
        workspace.load(applied)


def diverged(workspace: Workspace, work: str) -> ForkError:
    """Return the error for a workspace and a patchset that have both changed."""
    name = workspace.name
    return ForkError(
        f"{workspace} has {work}, and patchset/{name} or its pin has changed since it was opened.",
        f"To keep both, rename {workspace}, run `vllm-fork edit {name}` and cherry-pick your "
        f"commits. `vllm-fork export --force {name}` overwrites the patchset's side.",
    )


def _title(pin: Pin, series: Series) -> str:
    return f"{console.count(len(series.patches), 'patch')} on {pin}"
