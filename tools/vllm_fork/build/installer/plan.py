"""Decide what becomes of each installed distribution, or refuse."""

import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from . import launchers, requirements, undo
from .distribution import Distribution
from .errors import Refusal
from .install import MANIFEST, Install

Find = Callable[[str], Install]


class Move(NamedTuple):
    installed: Install
    target: Install


def to_undo(names: list[str], find: Find) -> list[Move]:
    """Return the moves to stock of these distributions, and of all that a delta changed too."""
    moves = []
    queue = list(names)
    for name in queue:
        installed = find(name)
        if record := undo.read(installed):
            _require_unedited(installed)
            moves.append(Move(installed, record.stock))
            queue += [other for other in record.distributions if other not in queue]
    return moves


def require_no_wheel(installed: Install) -> None:
    """Refuse to call a fork's wheel stock."""
    if installed.info(MANIFEST) in installed.rows and not undo.read(installed):
        release = installed.version.partition("+")[0]
        raise Refusal(
            f"{installed} was installed from a wheel, so there is no delta to undo.",
            f"Uninstall it, and install the official {installed.name}=={release}.",
        )


def to_apply(distributions: list[Distribution], find: Find) -> list[Move]:
    """Return the moves to this delta. What only an earlier delta changed goes back to stock."""
    names = [distribution.name for distribution in distributions]
    earlier = {move.installed.name: move for move in to_undo(names, find)}
    moves, versions, added = [], {}, []
    adapted: dict[str, str] = {}
    for original in reversed(distributions):  # vLLM is the first, and requires the others.
        distribution = original.requiring(adapted)
        if distribution.name in earlier:
            installed, stock = earlier.pop(distribution.name)
        else:
            installed = stock = find(distribution.name)
            _require_unedited(installed)
        target = installed
        has_wheel = installed is stock and installed.version == distribution.version
        if not has_wheel and installed.version != distribution.version_on(stock):
            target = distribution.apply(stock)
            scripts = Path(sysconfig.get_path("scripts"))
            launchers.update(stock, target, Path(sys.executable), scripts)
            undo.add(stock, target, names)
            moves.append(Move(installed, target))
        versions[distribution.name] = adapted[distribution.version] = target.version
        added += distribution.added_requirements
    versions |= {name: move.target.version for name, move in earlier.items()}
    if problems := requirements.unmet(added, versions):
        cause = "This build requires what stock does not, and this Python lacks it:"
        raise Refusal(cause, "Install that first.", problems)
    return [*reversed(moves), *earlier.values()]


def require_room(move: Move) -> None:
    """Refuse to overwrite a file that is not the distribution's own."""
    installed, target = move
    added = (path for path in target.pending if path not in installed.rows)
    strangers = [path for path in added if _is_taken(installed, path)]
    if strangers:
        cause = f"These files in {installed.site} are in the way, and are no part of {installed}:"
        raise Refusal(cause, "Remove them, or the package that they belong to.", strangers)


def _is_taken(installed: Install, path: str) -> bool:
    if not os.path.lexists(installed.site / path):
        return False
    return not any(own.startswith(f"{path}/") for own in installed.rows)


def _require_unedited(installed: Install) -> None:
    if problems := installed.edited_files():
        raise Refusal(
            f"Files of {installed} in {installed.site} have been edited:",
            f"Save any edits that you need. Then uninstall {installed.name}, and install it again.",
            problems,
        )
