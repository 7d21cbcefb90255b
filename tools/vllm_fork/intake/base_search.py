"""`--base auto`: find the release that patches, or an edited copy of vLLM, started from."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from packaging.version import Version

from vllm_fork import console
from vllm_fork.errors import ForkError
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.applying import Applier
from vllm_fork.patchset.config import Pin
from vllm_fork.series.stack import DoesNotApply
from vllm_fork.sync import releases, remotes, resolve_pin, store

AUTO = "auto"
_MOST_RELEASES = 30
_TRIES_FOR_A_BETTER_FIT = 5


def for_patches(
    root: Path, pin: Pin, applier: Applier, on_pin: AppliedPatches | None
) -> AppliedPatches | None:
    """Return the patches on the release that they fit best, or None if they fit none.

    Blob ids and line numbers that all agree end the search. Each release is a download, so only
    a few more are tried once one fits at all.
    """
    best, tries = on_pin, _TRIES_FOR_A_BETTER_FIT
    candidates = _nearest_first(root, pin, _mentioned_versions(applier))
    while not best or (any(_doubts(best)) and (tries := tries - 1) >= 0):
        if (candidate := next(candidates, None)) is None:
            break
        console.say(f"Trying {candidate}")
        with store.ensure(candidate).open_reader() as repository, suppress(DoesNotApply):
            applied = applier.apply(repository, candidate, [candidate.commit])
            if not best or _doubts(applied) < _doubts(best):
                best = applied
    return best


def for_copy(root: Path, pin: Pin, count_differences: Callable[[Pin], int]) -> Pin:
    """Return the release from which a copy differs least, going from the pin while that falls."""
    versions, best, least = _fetch_versions(pin), pin, count_differences(pin)
    pinned = releases.as_version(pin.version) or versions[-1]
    for direction in (
        [v for v in reversed(versions) if v < pinned],
        [v for v in versions if v > pinned],
    ):
        for candidate in _fetch_each(root, pin, direction):
            if (differences := count_differences(candidate)) > least:
                break
            if differences < least:
                best, least = candidate, differences
    return best


def older_releases(root: Path, pin: Pin, most: int) -> Iterator[Pin]:
    """Fetch the releases before the pin, the newest first. A pin that is no release has none."""
    if pinned := releases.as_version(pin.version):
        older = [version for version in reversed(_fetch_versions(pin)) if version < pinned]
        yield from _fetch_each(root, pin, older[:most])


def _doubts(applied: AppliedPatches) -> tuple[int, int]:
    return applied.guesses, applied.discrepancies


def _mentioned_versions(applier: Applier) -> set[Version]:
    """People often name the release in a patch's message, in its file's name or in a path."""
    words: list[str] = []
    for incoming in applier.incoming:
        words += [incoming.patch.name, incoming.patch.description.message]
        words += [name for file in incoming.patch.files for name in file.names]
    return set(map(Version, re.findall(r"\d{1,4}\.\d{1,4}(?:\.\d{1,4})?", " ".join(words))))


def _nearest_first(root: Path, pin: Pin, mentioned: set[Version]) -> Iterator[Pin]:
    versions, pinned = _fetch_versions(pin), releases.as_version(pin.version)
    place = sum(version < pinned for version in versions) if pinned else len(versions)
    ranked = sorted(
        (version for version in versions if version != pinned),
        key=lambda version: (version not in mentioned, abs(versions.index(version) - place)),
    )
    yield from _fetch_each(root, pin, ranked[:_MOST_RELEASES])


def _fetch_each(root: Path, pin: Pin, versions: list[Version]) -> Iterator[Pin]:
    for version in versions:
        yield resolve_pin.resolve(root, pin, str(version))


def _fetch_versions(pin: Pin) -> list[Version]:
    versions = remotes.fetch_release_tags(pin.git) if pin.git else releases.fetch_versions(pin.name)
    if not versions:
        raise ForkError(f"{pin.name} has no releases to search.", "Name a commit with --base.")
    return sorted(versions)
