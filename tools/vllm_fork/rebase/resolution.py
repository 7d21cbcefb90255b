"""Merge one commit onto a tree: by git, and then by syntax where git gave up on Python."""

from dataclasses import dataclass, field, replace
from functools import partial

from vllm_fork.git import Entry, Repository
from vllm_fork.rebase import merging
from vllm_fork.rebase.merging import Clash
from vllm_fork.rebase.moves import Follower, Move
from vllm_fork.rebase.notes import Note
from vllm_fork.rebase.syntax import merge
from vllm_fork.rebase.syntax.source import Doubt
from vllm_fork.series import delta
from vllm_fork.series.stack import Index


@dataclass
class Conflict:
    clash: Clash
    old_path: str
    """The file's name in the old release."""
    reasons: list[str]


@dataclass
class Result:
    tree: str
    """A file that is in conflict is here as upstream has it."""
    conflicts: list[Conflict] = field(default_factory=list)
    resolutions: list[Note] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    signature: list[object] = field(default_factory=list)
    """What git could not merge, in terms that stay the same when other lines change."""


def resolve(index: Index, base: str, onto: str, ours: str, auto: bool) -> Result:
    """`ours` is a commit whose parent is `base`. `onto` is a tree."""
    repository = index.repository
    tree, clashes = merging.trees(repository, base, onto, ours)
    if not clashes:
        return Result(tree)
    sources = {change.old: change.path for change in repository.changes(base, ours) if change.old}
    conflicts = [
        Conflict(c, sources.get(c.base, c.path) if c.base else c.path, []) for c in clashes
    ]
    result, files = (
        Result(tree, signature=[c.signature for c in clashes]),
        dict[str, Entry | None](),
    )
    if auto:
        files = _by_syntax(
            repository, base, onto, [c for c in conflicts if _is_python(c.clash)], result
        )
    result.conflicts = [each for each in conflicts if each.clash.path not in files]
    for conflict in result.conflicts:
        conflict.reasons = conflict.reasons or conflict.clash.messages
        if any(conflict.clash.stages):
            files[conflict.clash.path] = conflict.clash.upstream
    result.tree = index.put(tree, files)
    if auto and result.conflicts and _is_absorbed(index, onto, tree, clashes):
        return Result(onto)
    return result


def _is_python(clash: Clash) -> bool:
    """Both sides changed a module, or upstream deleted it; not a clash of names or types."""
    return (
        all(delta.is_python(clash.path, entry) for entry in (clash.base, clash.ours))
        and (clash.upstream is None or delta.is_python(clash.path, clash.upstream))
        and all(m.startswith(("CONFLICT (content)", "CONFLICT (modify/")) for m in clash.messages)
    )


def _by_syntax(
    repository: Repository, base: str, onto: str, conflicts: list[Conflict], result: Result
) -> dict[str, Entry | None]:
    """The files that are now settled. Moves come first, since they change other files."""
    by_line = partial(merging.lines, repository)
    texts = {c.clash.path: [repository.content(e) for e in c.clash.stages] for c in conflicts}
    follower = Follower(repository, base, onto, result.tree)
    follower.texts = {c.clash.path: texts[c.clash.path][1] for c in conflicts if c.clash.upstream}
    for conflict in conflicts:
        old, upstream, ours = texts[conflict.clash.path]
        try:
            texts[conflict.clash.path][2] = follower.follow(conflict.old_path, old, upstream, ours)
        except Doubt as doubt:
            conflict.reasons.append(str(doubt))

    settled: dict[str, bytes | None] = {p: t for p, t in follower.texts.items() if p not in texts}
    notes = list(follower.notes)
    for conflict in conflicts:
        clash, path = conflict.clash, conflict.clash.path
        old, _, ours = texts[path]
        if conflict.reasons:
            continue
        if clash.upstream is None:
            if ours == old and clash.base and clash.ours and clash.base.mode == clash.ours.mode:
                settled[path] = None
            continue
        merged = merge.merge(old, follower.texts[path], ours, by_line)
        conflict.reasons = [
            f"{d.detail} (in {d.where})" if d.where else d.detail for d in merged.doubts
        ]
        found = [replace(each, path=path) for each in merged.resolutions]
        if not merged.doubts:
            settled[path] = merged.text
            notes += found
            if not found and not follower.moves:
                notes.append(Note("neighbour", path, "", "upstream changed neighbouring lines"))
        elif merged.text and not follower.moves:
            clash.marked = merged.text
            notes += found

    if follower.moves and not all(c.clash.path in settled for c in conflicts):
        # Half of a move would leave the change in two places: the markers and its new home.
        for conflict in conflicts:
            conflict.reasons = conflict.reasons or list(conflict.clash.messages)
            conflict.reasons += [
                f"`{'.'.join(move.old)}` moved to {move}"
                for move in follower.moves
                if move.old_path == conflict.old_path
            ]
        return {}
    result.resolutions, result.moves = notes, follower.moves
    modes = repository.entries(result.tree, *settled) if settled else {}
    return {
        path: None if text is None else Entry(modes[path].mode, repository.store(text))
        for path, text in settled.items()
    }


def _is_absorbed(index: Index, onto: str, merged: str, clashes: list[Clash]) -> bool:
    """Whether upstream has the whole patch, and git was put off only by changes beside it."""
    repository = index.repository
    if not all(_is_python(clash) and clash.upstream for clash in clashes):
        return False
    if index.put(merged, {clash.path: clash.upstream for clash in clashes}) != onto:
        return False
    for clash in clashes:
        old, upstream, ours = (repository.content(entry) for entry in clash.stages)
        found = merge.merge(old, upstream, ours, partial(merging.lines, repository), absorb=True)
        if found.doubts or found.text != upstream:
            return False
    return True
