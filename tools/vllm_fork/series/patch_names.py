"""Find the patch that a user means."""

import difflib
import re
from pathlib import PurePosixPath

from vllm_fork.errors import ForkError
from vllm_fork.patchset.series import Series
from vllm_fork.series import patch_files


def find_in(series: Series, given: str) -> str:
    """Return the name of one of a series' patches, which may be parked."""
    names = [patch.name for patch in series.patches] + [patch.name for patch in series.parked]
    return find_name(given, names)


def find_name(given: str, names: list[str]) -> str:
    """Return the name that is meant by a path, a file name, or that without its suffix."""
    wanted = PurePosixPath(given).name
    for form in (str, _stem, _as_added):
        matches = [name for name in names if form(name) == form(wanted)]
        if len(matches) == 1:
            return matches[0]
    close = difflib.get_close_matches(wanted, names, n=1)
    hint = f"; did you mean {close[0]}?" if close else "."
    raise ForkError(
        f"The series has no patch {given}{hint}", "`vllm-fork status` lists the patches."
    )


def unnumbered(stem: str) -> str:
    """Return a file's stem without the number that `git format-patch` puts in front."""
    return re.sub(r"^(v\d+-)?\d{4}-(?=.)", "", stem)


def _stem(name: str) -> str:
    return name.removesuffix(".patch").removesuffix(".diff")


def _as_added(name: str) -> str:
    return patch_files.claim_name(unnumbered(_stem(name)), set())
