"""Refuse a whole file that was written for an older tree, since it would undo what came after."""

from vllm_fork import console
from vllm_fork.errors import ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.intake import base_search
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.diff import Hunk
from vllm_fork.patchset.fork import Fork
from vllm_fork.series import delta
from vllm_fork.series.delta import FileDelta
from vllm_fork.sync import store

_MOST_RELEASES = 30


def refuse(fork: Fork, applied: AppliedPatches) -> None:
    """Raise if a changed file is nearer to its version without the series, or in an older release.

    Each release is a download, so the search goes back only while a file keeps coming nearer.
    """
    pin, repository = applied.pin, store.ensure(applied.pin)
    files = list(filter(_may_undo, delta.between(repository, applied.start, applied.tree)))
    if not files:
        return
    base = f"--package {pin.name} --base" if pin.is_package else "--base"
    distances = {file.path: _size(file.hunks) for file in files}
    if nearer := _come_nearer(repository, pin.commit, files, distances):
        raise ForkError(
            f"These files would undo what this fork's patches do to them:{itemize(nearer)}",
            f"They seem to be copies from the stock {pin}. Add {base} {pin.release}, which takes "
            "only what differs from that.",
        )
    origins: dict[str, Pin] = {}
    try:
        for release in base_search.older_releases(fork.root, pin, _MOST_RELEASES):
            nearer = _come_nearer(store.ensure(release), release.commit, files, distances)
            if not nearer:
                break
            origins |= dict.fromkeys(nearer, release)
    except ForkError as error:
        console.warn(f"the changed files were not compared with older releases. {error.cause}")
    if origins:
        lines = [f"{path} is nearer to {release}" for path, release in origins.items()]
        raise ForkError(
            f"These files would undo upstream's changes up to {pin}:{itemize(lines)}",
            "Name the release that they were copied from, as in "
            f"{base} {next(iter(origins.values())).release}. To undo those changes on purpose, add "
            f"{base} {pin.release}.",
        )


def _may_undo(file: FileDelta) -> bool:
    """A new file does not, and one insertion is taken for an edit."""
    if not (file.old and file.new):
        return False
    return len(file.hunks) > 1 or any(hunk.removed for hunk in file.hunks)


def _come_nearer(
    repository: Repository, commit: str, files: list[FileDelta], distances: dict[str, int]
) -> list[str]:
    """Return the files that differ less from a commit's than from any before, and note that."""
    entries = repository.entries(commit, *(file.old_path for file in files))
    nearer = []
    for file in files:
        entry = entries.get(file.old_path)
        if entry and file.new and entry != file.old:
            distance = _size(delta.of_blobs(repository, entry, file.new))
            if distance < distances[file.path]:
                distances[file.path] = distance
                nearer.append(file.path)
    return nearer


def _size(hunks: list[Hunk]) -> int:
    return sum(len(hunk.added) + len(hunk.removed) for hunk in hunks)
