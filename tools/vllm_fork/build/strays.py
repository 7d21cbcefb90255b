"""Warn of files that do not end up where their author would expect."""

import re
from collections.abc import Iterable

from vllm_fork import console
from vllm_fork.build import spliceability
from vllm_fork.errors import itemize
from vllm_fork.filetree import is_leftover
from vllm_fork.git import Change, Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.sync import packages

_NEVER_MEANT_TO_SHIP = re.compile(r"(tests?|docs?|examples|benchmarks)/.*|\..*|[^/]*(?<!\.py)")


def warn_of_unshipped(repository: Repository, pin: Pin, changes: list[Change]) -> None:
    """Warn of new files that the wheel will lack, unless they join upstream's own such files."""
    strays = []
    for change in changes:
        path, top = change.path, change.path.partition("/")[0]
        if change.old or _ships(pin, path) or _NEVER_MEANT_TO_SHIP.fullmatch(path):
            continue
        is_excluded = pin.vendor and path.startswith(f"{pin.vendor.package}/")
        if is_excluded or not repository.find(f"{pin.commit}:{top}"):
            strays.append(path)
    if strays:
        package = packages.main_folder(repository, pin)
        console.warn(
            f"these new files of the {pin.name} series will not be in the wheel:{itemize(strays)}\n"
            f"To ship them, put them in the part of {package}/ that ships, or in the overlay."
        )


def warn_of_leftovers(shipped: Iterable[str]) -> None:
    if leftovers := [path for path in sorted(shipped) if is_leftover(path)]:
        console.warn(f"the wheel gets these files, which look like leftovers:{itemize(leftovers)}")


def _ships(pin: Pin, path: str) -> bool:
    if pin.is_package:
        return False  # It does if its top folder is the package's.
    return pin.vendor.includes(path) if pin.vendor else spliceability.is_shipped(path)
