"""Forks of real releases, for the benchmarks of rebasing."""

from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from measuring import TOOLKIT, measure
from vllm_fork import git
from vllm_fork.git import Entry, Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.patch import Description
from vllm_fork.series import patch_files
from vllm_fork.series.stack import Index
from vllm_fork.sync import releases


def pin(version: str) -> Pin:
    return releases.fetch_pin(Pin("vllm", ""), Version(version))


def with_text(index: Index, tree: str, path: str, text: str) -> str:
    """Return a tree in which one of its files has another text."""
    mode = index.repository.entries(tree, path)[path].mode
    return index.put(tree, {path: Entry(mode, index.repository.store(text.encode()))})


def render(repository: Repository, before: str, after: str, subject: str) -> bytes:
    """Return the patch that turns one tree into another."""
    description = Description.of(git.NAME, git.EMAIL, git.DATE, subject)
    return patch_files.render(repository, patch_files.Commit(before, after, description)).raw


def create(folder: Path, release: Pin, patches: Sequence[bytes]) -> list[Path]:
    """Start a fork that has these patches, and return their files."""
    measure((*TOOLKIT, "init", folder, "--empty", "--version", release.release))
    series = folder / "patchset" / "vllm" / "series"
    files = [series.with_name(f"{number}.patch") for number in range(len(patches))]
    for file, content in zip(files, patches, strict=True):
        file.write_bytes(content)
    series.write_text("".join(f"{file.name}\n" for file in files))
    return files
