"""The key under which a resolution made by hand is remembered.

Users keep files that are named by its `repr()`. So its form must stay, and so must the wording and
the order of the problems in `_BY_WORDING`.
"""

import re

from vllm_fork.rebase.finding import Finding
from vllm_fork.series.delta import FileDelta

# Each kind, with words that its `detail` has.
_BY_WORDING = (
    ("compile", ""),
    ("undefined", ""),
    ("duplicate", " is there "),
    ("field", "the required field "),
    ("duplicate", " are both there"),
    ("misplaced", ""),
    ("import", " no longer exists"),
)


def of(old: list[FileDelta], signature: list[object], problems: list[Finding]) -> object:
    """Return the key of a patch's stop: by what git could not merge, or else by its problems.

    Other problems count only where there is none of `_BY_WORDING`, and then by the names that they
    quote, so that a new check or a new ty orphans no resolution.
    """
    worded = [
        (each.kind, each.path, each.detail.partition(" (line")[0])
        for kind, words in _BY_WORDING
        for each in problems
        if each.kind.removesuffix("-moved") == kind and words in each.detail
    ]
    named = [(each.kind, each.path, re.findall("`(.+?)`", each.detail)) for each in problems]
    hunks = [(hunk.removed, hunk.added) for file in old for hunk in file.hunks]
    return hunks, signature or worded or named


def former_problems(warnings: list[Finding]) -> list[Finding]:
    """Return the warnings that once stopped a rebase, and so may have a resolution."""
    return [warning for warning in warnings if warning.kind == "duplicate"]
