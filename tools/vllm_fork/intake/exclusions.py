"""`--exclude`: which files the user leaves out, and which could be left out at no cost."""

import fnmatch
import re
from collections.abc import Iterable, Sequence

from vllm_fork import console
from vllm_fork.errors import itemize
from vllm_fork.patchset.config import Pin

_UNSHIPPED_FOLDERS = (
    *("tests/*", "test/*", "docs/*", "doc/*", "examples/*", "benchmarks/*", "docker/*"),
    *("recipes/*", ".github/*", ".buildkite/*", "tools/pre_commit/*", "requirements/test*"),
)
_UNSHIPPED_FILE = re.compile(r"[^/]*\.(md|rst|ya?ml)|\.gitignore")


def covers(globs: Iterable[str], path: str) -> bool:
    """Return whether a glob matches a path or a folder above it. One with no / matches a name."""
    for glob in globs:
        pattern = glob.removeprefix("./").strip("/").replace("**/", "*")
        candidates = [path[: end.start()] for end in re.finditer("/|$", path)]
        if "/" not in glob:
            candidates.append(path.rpartition("/")[2])
        if path == glob or any(fnmatch.fnmatchcase(name, pattern) for name in candidates):
            return True
    return False


def unshipped_globs(pin: Pin, paths: Iterable[str]) -> list[str]:
    """Return globs for those of the paths that have no effect on the wheel."""
    globs = []
    for path in paths:
        if folders := [glob for glob in _UNSHIPPED_FOLDERS if covers([glob], path)]:
            globs += folders
        elif _UNSHIPPED_FILE.fullmatch(path) or (pin.vendor and not pin.vendor.includes(path)):
            globs.append(f"/{path}")
    return list(dict.fromkeys(globs))


def as_options(globs: Iterable[str]) -> str:
    return " ".join(f"--exclude '{glob}'" for glob in globs)


def report(globs: Sequence[str], excluded: list[str]) -> None:
    """Say what was left out, and which globs had no effect."""
    if excluded:
        console.say(f"Excluded:{itemize(list(dict.fromkeys(excluded)), len(excluded))}")
    for glob in globs:
        if not any(covers([glob], path) for path in excluded):
            console.warn(f"{as_options([glob])} matches no file that changes.")
