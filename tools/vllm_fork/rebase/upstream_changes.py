"""What upstream did to the lines of a conflict, and in which commits."""

import re
from dataclasses import dataclass, field

from vllm_fork import console
from vllm_fork.console import redact
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.diff import Hunk
from vllm_fork.process import CommandFailed
from vllm_fork.rebase.auto_resolve import Conflict
from vllm_fork.series import delta
from vllm_fork.sync import remotes
from vllm_fork.text import decode

_CONTEXT = 3


@dataclass
class UpstreamChanges:
    diff: str = ""
    commits: list[tuple[str, str]] = field(default_factory=list)
    """Each one's id and subject, newest first."""


def explain(repository: Repository, conflict: Conflict, old: Pin, new: Pin) -> UpstreamChanges:
    """Return upstream's hunks beside a conflict. For a git pin, fetch their commits too."""
    base, upstream, _ = conflict.unmerged.stages
    changes, telling = UpstreamChanges(), None
    if hunks := touching(repository, conflict):
        lines = repository.content(base).split(b"\n")
        changes.diff = "".join(_with_context(hunk, lines) for hunk in hunks)
        changed = {line for hunk in hunks for line in (*hunk.removed, *hunk.added)}
        both = lines + repository.content(upstream).split(b"\n")
        telling = {line for line in changed if both.count(line) <= 2} or changed
    if old.git and new.git and old.commit != new.commit:
        try:
            changes.commits = _commits(remotes.fetch_history(old, new), conflict, old, new, telling)
        except CommandFailed as failure:
            console.warn(redact(f"cannot read upstream's history:{failure.tail}"))
    return changes


def touching(repository: Repository, conflict: Conflict) -> list[Hunk]:
    """Return upstream's hunks that overlap or adjoin the patch's, in a file with markers."""
    base, upstream, ours = conflict.unmerged.stages
    if not (base and upstream and ours and conflict.unmerged.marked):
        return []
    mine = [hunk.old_range for hunk in delta.of_blobs(repository, base, ours)]
    return [
        hunk
        for hunk in delta.of_blobs(repository, base, upstream)
        if any(start <= hunk.old_range[1] and hunk.old_range[0] <= stop for start, stop in mine)
    ]


def _with_context(hunk: Hunk, lines: list[bytes]) -> str:
    start, stop = hunk.old_range
    parts = (
        (" ", lines[max(0, start - _CONTEXT) : start]),
        ("-", hunk.removed),
        ("+", hunk.added),
        (" ", lines[stop:-1][:_CONTEXT]),
    )
    body = "".join(f"{sign}{decode(line).rstrip()}\n" for sign, each in parts for line in each)
    return f"@@ line {hunk.new_start} @@\n{body}"


def _commits(
    history: Repository, conflict: Conflict, old: Pin, new: Pin, lines: set[bytes] | None
) -> list[tuple[str, str]]:
    """Those that added or removed one of the lines; with none given, all that touch the file."""
    paths = {conflict.old_path, conflict.unmerged.path}
    span = f"{old.commit}...{new.commit}"
    log = history.run(
        "log", "--no-merges", "-p", "-U0", "-M", "--format=%x00%H %s", span, "--", *paths
    )
    found = []
    for entry in re.split(rb"(?m)^\0", log)[1:]:
        title, _, diff = entry.partition(b"\n")
        touched = {line for hunk in delta.hunks(diff) for line in (*hunk.removed, *hunk.added)}
        if not lines or touched & lines:
            commit, _, subject = decode(title).partition(" ")
            found.append((commit, subject))
    return found
