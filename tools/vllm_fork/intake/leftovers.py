"""Keep backups, rejected hunks and caches out of an incoming patch."""

import posixpath
from dataclasses import replace

from vllm_fork.filetree import is_leftover
from vllm_fork.intake.tree import Tree
from vllm_fork.patchset.diff import FileDiff
from vllm_fork.patchset.patch import Patch
from vllm_fork.series.stack import Index


def omit(patch: Patch, tree: Tree) -> tuple[Patch, list[str]]:
    """Return the patch without its sections on leftovers, and their paths as it writes them."""
    omitted = [file for file in patch.files if _is_on_a_leftover(file, tree)]
    kept = [file for file in patch.files if file not in omitted]
    return replace(patch, files=kept), [file.paths[-1] for file in omitted]


def delete(index: Index, before: str, after: str) -> tuple[str, list[str]]:
    """Return the tree `after` without leftovers that a rename or a copy made, and their paths."""
    changes = index.repository.changes(before, after)
    paths = [change.path for change in changes if not change.old and is_leftover(change.path)]
    return index.put(after, dict.fromkeys(paths)), paths


def _is_on_a_leftover(file: FileDiff, tree: Tree) -> bool:
    """`diff engine.py.orig engine.py` is not, nor is a change to such a file that upstream has."""
    if len({posixpath.basename(path) for path in file.paths}) > 1:
        return False
    parts = file.paths[-1].split("/")
    endings = ("/".join(parts[start:]) for start in range(len(parts)))
    return is_leftover(file.paths[-1]) and not any(map(tree.has_here_or_in_package, endings))
