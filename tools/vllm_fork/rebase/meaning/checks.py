"""Run every check of meaning on one carried patch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm_fork.git import Repository
from vllm_fork.patchset.config import OVERLAY
from vllm_fork.pysource.modules import Modules
from vllm_fork.rebase.finding import Finding, Findings
from vllm_fork.rebase.meaning import look_alikes, names, order, positions
from vllm_fork.rebase.meaning.versions import Versions
from vllm_fork.rebase.moves import Move
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import decode

_IMPORTED_ROOT = re.compile(rb"(?m)^\s*(?:from|import) +(\w+)")
_TOO_DEEP = Finding("unverified", "", "", "its code is nested too deeply to follow its names")


def check(
    repository: Repository,
    trees: tuple[str, str, str, str],
    old: list[FileDelta],
    new: list[FileDelta],
    moves: Sequence[Move] | None,
) -> Findings:
    """Return a carried patch's problems and its warnings.

    The trees are the base, the patch's, upstream's and the result. `moves` is None if a person
    chose where the hunks go, and in which order.
    """
    base, ours, upstream, merged = (Modules(repository, tree) for tree in trees)
    before, after = ([file for file in files if file.is_python] for files in (old, new))
    versions = Versions(base, ours, upstream, merged, before, after)
    try:
        problems = positions.shifted(versions)
        if moves is not None:
            problems += look_alikes.unfounded_renames(versions, moves)
            problems += look_alikes.bypassed(versions, moves)
            problems += names.rebound(versions, moves) + names.left_behind(versions)
            problems += order.outranked(versions)
    except RecursionError:
        return Findings(warnings=[_TOO_DEEP])
    return Findings(list(dict.fromkeys(problems)))


def check_overlay(
    repository: Repository, before: str, after: str, files: Mapping[str, bytes]
) -> Findings:
    """Return what the overlay passes or reads by position and the new tree has shifted."""
    old, new = (Modules(repository, tree, files) for tree in (before, after))
    found = Findings()
    upstream = Modules(repository, before)
    for path, text in files.items() if repository.tree_of(before) != after else []:
        roots = {decode(root) for root in _IMPORTED_ROOT.findall(text)}
        if not path.endswith(".py") or all(upstream.source(root) is None for root in roots):
            continue
        shown = f"patchset/{OVERLAY}/{path}"
        try:
            problems = positions.shifted_in_file(path, old, new)
            found.problems += [replace(problem, path=shown) for problem in problems]
        except RecursionError:
            found.warnings.append(replace(_TOO_DEEP, path=shown))
    return found
