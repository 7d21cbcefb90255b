"""What the other side did to the functions of a conflict, and in which commits."""

import re
from collections.abc import Sequence

from vllm_fork import console
from vllm_fork.console import redact
from vllm_fork.git import Entry, Repository
from vllm_fork.merge.cherry_pick import Conflict
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.diff import Hunk
from vllm_fork.process import CommandFailed
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import Function
from vllm_fork.series import delta
from vllm_fork.sync import remotes
from vllm_fork.text import decode

_CONTEXT = 3

Span = tuple[int, int]
"""The start and stop of some lines, counted from 0."""


def touching(repository: Repository, conflict: Conflict) -> list[Hunk]:
    """Return the other side's hunks that overlap or adjoin the patch's, in a file with markers."""
    base, upstream, ours = conflict.unmerged.stages
    if not (base and upstream and ours and conflict.unmerged.marked):
        return []
    spans = [hunk.old_range for hunk in delta.of_blobs(repository, base, ours)]
    return _within(delta.of_blobs(repository, base, upstream), spans)


def touch(one: Hunk, other: Hunk) -> bool:
    """Return whether two hunks of one file overlap or adjoin."""
    return bool(_within([one], [other.old_range]))


def of_conflict(repository: Repository, conflict: Conflict, hunks: list[Hunk]) -> str:
    """Return the other side's whole change to each function that has one of its `hunks`."""
    base, upstream, _ = conflict.unmerged.stages
    if not (base and upstream and hunks):
        return ""
    text, spans = repository.content(base), [hunk.old_range for hunk in hunks]
    for start, stop in list(spans) if conflict.old_path.endswith(".py") else ():
        for line in {max(start, 1) if start == stop else start + 1, max(stop, 1)}:
            around = walking.definitions_at(text, line)
            if function := next((node for node in around if isinstance(node, Function)), None):
                spans.append((function.lineno - 1, function.end_lineno or function.lineno))
    return between(repository, base, upstream, spans)


def between(repository: Repository, old: Entry, new: Entry, spans: Sequence[Span]) -> str:
    """Return the hunks of a true diff of two files that change something in the old one's spans."""
    wanted = [hunk.old_range for hunk in _within(delta.of_blobs(repository, old, new), spans)]
    text = repository.run("diff", "--no-ext-diff", f"-U{_CONTEXT}", old.id, new.id)
    lines = []
    for hunk in delta.hunks(text):
        first, last = hunk.old_range
        if any(first <= start and stop <= last for start, stop in wanted):
            lines += [
                f"@@ line {hunk.new_start} @@",
                *(decode(line).rstrip() for line in hunk.lines),
            ]
    return "".join(f"{line}\n" for line in lines)


def commits(
    repository: Repository, conflict: Conflict, hunks: list[Hunk], old: Pin, new: Pin
) -> list[tuple[str, str]]:
    """Return the id and subject of each commit behind a conflict. Only git pins have any."""
    if not (old.git and new.git and old.commit != new.commit):
        return []
    changed = {line for hunk in hunks for line in (*hunk.removed, *hunk.added)}
    sides = conflict.unmerged.base, conflict.unmerged.upstream
    both = b"\n".join(map(repository.content, sides)).split(b"\n")
    telling = {line for line in changed if both.count(line) <= 2} or changed
    try:
        return _commits(remotes.fetch_history(old, new), conflict, old, new, telling)
    except CommandFailed as failure:
        console.warn(redact(f"cannot read upstream's history:{failure.tail}"))
        return []


def _within(hunks: list[Hunk], spans: Sequence[Span]) -> list[Hunk]:
    edges = {line for start, stop in spans for line in range(start, stop + 1)}
    return [h for h in hunks if not edges.isdisjoint(range(h.old_range[0], h.old_range[1] + 1))]


def _commits(
    history: Repository, conflict: Conflict, old: Pin, new: Pin, lines: set[bytes]
) -> list[tuple[str, str]]:
    """Those that added or removed one of the lines; with none given, all that touch the file."""
    paths = {conflict.old_path, conflict.unmerged.path}
    span = f"{old.commit}...{new.commit}"
    log = history.run(
        "log", "--no-merges", "-p", "-U0", "-M", "--format=%x00%H %s", span, "--", *paths
    )
    behind = []
    for entry in re.split(rb"(?m)^\0", log)[1:]:
        title, _, diff = entry.partition(b"\n")
        touched = {line for hunk in delta.hunks(diff) for line in (*hunk.removed, *hunk.added)}
        if not lines or touched & lines:
            commit, _, subject = decode(title).partition(" ")
            behind.append((commit, subject))
    return behind
