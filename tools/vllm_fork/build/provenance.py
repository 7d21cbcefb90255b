"""Check that the official wheel was built from the pinned source."""

import hashlib
import re
from dataclasses import dataclass

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from vllm_fork import console, storage
from vllm_fork.build import official, version
from vllm_fork.build.official import FETCHED_FOLDERS, VERSION_MODULE, OfficialWheel
from vllm_fork.errors import ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.sync import archive


@dataclass(frozen=True)
class Stamps:
    """The commits that upstream's builds recorded in the wheel and in the source."""

    wheel: str
    source: str


def differing_stamps(wheel: OfficialWheel, store: Repository, pin: Pin) -> Stamps | None:
    """Return the stamps of the wheel and the source, if both have one and they differ."""
    theirs, source_stamp = _stamp(wheel), archive.upstream_commit(store, pin.commit)
    if (
        theirs
        and source_stamp
        and not (source_stamp.startswith(theirs) or theirs.startswith(source_stamp))
    ):
        return Stamps(theirs, source_stamp)
    return None


def verify(wheel: OfficialWheel, store: Repository, pin: Pin) -> None:
    """Raise unless the wheel was built from the pinned source.

    The commit stamp is the only witness for the compiled members, whose sources a wheel lacks. A
    release's own pair needs none, and upstream has at times built it from two commits.

    Both inputs are immutable, so a pair that has passed is not compared again.
    """
    passed = storage.cache("verified") / storage.key(version.FORMAT, wheel.sha256, pin.commit)
    if storage.renew(passed):
        return
    with console.progress(f"Comparing {wheel.path.name} with the source"):
        problems = _file_problems(wheel, store, pin)
        if problems or not _is_the_releases_own(wheel, pin):
            doubts = _commit_problems(wheel, store, pin)
            if doubts and (problems or not _has_the_releases_stamp(wheel, pin)):
                problems = doubts + problems
    if problems:
        remedy, release = "Pin the source and wheel of one release.", Version(wheel.version).public
        if pin.version not in (None, release) and not pin.git:
            remedy = f"To build for that wheel's release, add --for {release}."
        elif _is_the_releases_own(wheel, pin) and parse_wheel_filename(wheel.path.name)[2]:
            remedy = (
                "Upstream built this wheel again, from a later commit. In fork.toml, pin the "
                "checksum of the release's first wheel, whose name has no build number."
            )
        raise ForkError(
            f"{wheel.path.name} was not built from the pinned source:{itemize(problems)}",
            f"Its compiled code may not fit that source. {remedy}",
        )
    if stamps := differing_stamps(wheel, store, pin):
        console.say(
            f"Upstream stamped {wheel.path.name} with commit {stamps.wheel}, and its source with "
            f"{stamps.source}. Their files agree, and the manifest records both."
        )
    passed.touch()


def _commit_problems(wheel: OfficialWheel, store: Repository, pin: Pin) -> list[str]:
    if stamps := differing_stamps(wheel, store, pin):
        return [
            f"it was built from commit {stamps.wheel}, and the source is commit {stamps.source}"
        ]
    if archive.upstream_commit(store, pin.commit) == pin.commit and not _stamp(wheel):
        return ["it does not record its commit, so only the release's archive can stand for it"]
    has_both_stamps = _stamp(wheel) and archive.upstream_commit(store, pin.commit)
    if not has_both_stamps and pin.version and Version(wheel.version).public != pin.version:
        return [f"it is not of release {pin.version}, and no commit shows that its source is"]
    return []


def _is_the_releases_own(wheel: OfficialWheel, pin: Pin) -> bool:
    """Whether upstream published this wheel and the pinned source as one release."""
    return not pin.git and wheel.sha256 in pin.wheels.values()


def _has_the_releases_stamp(wheel: OfficialWheel, pin: Pin) -> bool:
    """Whether it was built from the same commit as the release's own wheel."""
    architecture = official.architecture_of(wheel.path.name) or ""
    if pin.git or architecture not in pin.wheels or not (stamp := _stamp(wheel)):
        return False
    with official.open_wheel(official.resolve_artifact(pin, architecture)) as release_wheel:
        theirs = _stamp(release_wheel)
    return theirs is not None and (stamp.startswith(theirs) or theirs.startswith(stamp))


def _stamp(wheel: OfficialWheel) -> str | None:
    return archive.stamped_commit(wheel.read(VERSION_MODULE))


def _file_problems(wheel: OfficialWheel, store: Repository, pin: Pin) -> list[str]:
    source = store.entries(pin.commit)
    packaged = {path.rpartition("/")[0] for path in source if path.startswith(f"{pin.name}/")}
    problems = []
    for path, entry in source.items():
        if path in wheel.members:
            content = wheel.read(path)
            blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False)
            if blob.hexdigest() != entry.id and path != VERSION_MODULE:
                problems.append(f"{path} differs")
        elif path.startswith(f"{pin.name}/") and path.endswith(".py"):
            problems.append(f"{path} is not in the wheel")
    for path in wheel.members.keys() - source.keys() - {VERSION_MODULE}:
        is_module = path.endswith(".py") and path.rpartition("/")[0] in packaged
        is_generated = re.sub(r"_pb2(_grpc)?\.py$", ".proto", path) in source
        if is_module and not (is_generated or path.startswith(FETCHED_FOLDERS)):
            problems.append(f"{path} is not in the source")
    return sorted(problems)
