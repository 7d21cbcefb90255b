"""Check that the official wheel was built from the pinned source."""

import hashlib

from vllm_fork import console, storage
from vllm_fork.build import version
from vllm_fork.build.official import FETCHED_FOLDERS, VERSION_MODULE, OfficialWheel
from vllm_fork.errors import ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.sync import archive


def verify(wheel: OfficialWheel, store: Repository, pin: Pin) -> None:
    """Raise unless the wheel was built from the pinned source.

    Both inputs are immutable, so a pair that has passed is not compared again.
    """
    passed = storage.cache("verified") / storage.key(version.FORMAT, wheel.sha256, pin.commit)
    if passed.exists():
        return
    with console.progress(f"Comparing {wheel.path.name} with the source"):
        problems = _commit_problems(wheel, store, pin) + _file_problems(wheel, store, pin)
    if problems:
        raise ForkError(
            f"{wheel.path.name} was not built from the pinned source:{itemize(problems)}",
            "Its compiled code may not fit that source. Pin the source and wheel of one release.",
        )
    passed.touch()


def _commit_problems(wheel: OfficialWheel, store: Repository, pin: Pin) -> list[str]:
    """The stamp is the only witness for the compiled members, whose sources a wheel lacks."""
    theirs = archive.stamped_commit(wheel.read(VERSION_MODULE))
    ours = archive.upstream_commit(store, pin.commit)
    if theirs and ours and not (ours.startswith(theirs) or theirs.startswith(ours)):
        return [f"it was built from commit {theirs}, and the source is commit {ours}"]
    if ours == pin.commit and not theirs:
        return ["it does not record its commit, so only the release's archive can stand for it"]
    return []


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
        is_module_of_ours = path.endswith(".py") and path.rpartition("/")[0] in packaged
        if is_module_of_ours and not path.startswith(FETCHED_FOLDERS):
            problems.append(f"{path} is not in the source")
    return sorted(problems)
