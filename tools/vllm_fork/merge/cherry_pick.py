"""Merge one commit onto a tree: by git, and then by syntax where git gave up on Python."""

from dataclasses import dataclass, field, replace
from functools import partial

from vllm_fork.git import Entry, Repository
from vllm_fork.merge import three_way
from vllm_fork.merge.moves import Move, MoveFollower
from vllm_fork.merge.note import Note
from vllm_fork.merge.syntax import merge, prose
from vllm_fork.merge.syntax.source import TOO_DEEP, AmbiguousMerge
from vllm_fork.merge.three_way import UnmergedPath
from vllm_fork.series import delta
from vllm_fork.series.stack import Index
from vllm_fork.text import IrregularText


@dataclass
class Conflict:
    """An unmerged path that is left for a person, and why."""

    unmerged: UnmergedPath
    old_path: str
    """The file's name in the old release."""
    reasons: list[str]
    partly_merged: bytes | None = None
    """The file with markers only where syntax did not help either, if it helped anywhere."""


@dataclass
class MergeResult:
    tree: str
    """A file that is in conflict is here as upstream has it."""
    conflicts: list[Conflict] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    unmerged: list[UnmergedPath] = field(default_factory=list)
    """What git could not merge, whether or not syntax could."""


def cherry_pick(index: Index, base: str, onto: str, ours: str, *, auto: bool) -> MergeResult:
    """Merge the commit `ours`, whose parent is `base`, onto the tree `onto`."""
    repository = index.repository
    if repository.tree_of(base) == onto:
        return MergeResult(repository.tree_of(ours))
    tree, unmerged = three_way.merge_trees(repository, base, onto, ours)
    if not unmerged:
        return MergeResult(tree)
    conflicts = _conflicts(repository, base, ours, unmerged)
    result, files = MergeResult(tree, unmerged=unmerged), dict[str, Entry | None]()
    if auto:
        in_python = [conflict for conflict in conflicts if _is_python(conflict.unmerged)]
        files = _by_syntax(repository, base, onto, in_python, result)
    result.conflicts = [conflict for conflict in conflicts if conflict.unmerged.path not in files]
    for conflict in result.conflicts:
        conflict.reasons = conflict.reasons or conflict.unmerged.messages
        if any(conflict.unmerged.stages):
            files[conflict.unmerged.path] = conflict.unmerged.upstream
    result.tree = index.put(tree, files)
    if result.conflicts:
        is_empty = auto and _is_absorbed(index, onto, tree, unmerged)
    else:
        is_empty = _leaves_only_prose(repository, base, ours, onto, result.tree)
    return MergeResult(onto, unmerged=unmerged) if is_empty else result


def with_markers(
    repository: Repository, base: str, onto: str, ours: str, conflicts: list[Conflict]
) -> dict[str, bytes]:
    """Return the text of each conflict that has one, with both sides and the base in markers."""
    _, unmerged = three_way.merge_trees(repository, base, onto, ours, show_base=True)
    by_git = {path.path: path.marked for path in unmerged}
    return {
        conflict.unmerged.path: text
        for conflict in conflicts
        if (text := conflict.partly_merged or by_git.get(conflict.unmerged.path))
    }


def _conflicts(
    repository: Repository, base: str, ours: str, unmerged: list[UnmergedPath]
) -> list[Conflict]:
    old_paths = {change.old: change.path for change in repository.changes(base, ours) if change.old}
    return [
        Conflict(path, old_paths.get(path.base, path.path) if path.base else path.path, [])
        for path in unmerged
    ]


def _is_python(unmerged: UnmergedPath) -> bool:
    """Both sides changed a module, or upstream deleted it; not a clash of names or types."""
    return (
        all(delta.is_python(unmerged.path, entry) for entry in (unmerged.base, unmerged.ours))
        and (unmerged.upstream is None or delta.is_python(unmerged.path, unmerged.upstream))
        and all(
            m.startswith(("CONFLICT (content)", "CONFLICT (modify/")) for m in unmerged.messages
        )
    )


def _by_syntax(
    repository: Repository, base: str, onto: str, conflicts: list[Conflict], result: MergeResult
) -> dict[str, Entry | None]:
    """The files that are now settled. Moves come first, since they change other files."""
    by_line = partial(three_way.merge_lines, repository)
    texts = {c.unmerged.path: [repository.content(e) for e in c.unmerged.stages] for c in conflicts}
    follower = MoveFollower(repository, base, onto, result.tree)
    follower.texts = {
        c.unmerged.path: texts[c.unmerged.path][1] for c in conflicts if c.unmerged.upstream
    }
    for conflict in conflicts:
        old, upstream, ours = texts[conflict.unmerged.path]
        try:
            texts[conflict.unmerged.path][2] = follower.follow(
                conflict.old_path, old, upstream, ours
            )
        except (AmbiguousMerge, IrregularText) as ambiguity:
            conflict.reasons.append(str(ambiguity))
        except RecursionError:
            conflict.reasons.append(TOO_DEEP)

    settled: dict[str, bytes | None] = {p: t for p, t in follower.texts.items() if p not in texts}
    notes = list(follower.notes)
    for conflict in conflicts:
        unmerged, path = conflict.unmerged, conflict.unmerged.path
        old, _, ours = texts[path]
        if conflict.reasons:
            continue
        if unmerged.upstream is None:
            if (
                ours == old
                and unmerged.base
                and unmerged.ours
                and unmerged.base.mode == unmerged.ours.mode
            ):
                settled[path] = None
            continue
        merged = merge.merge(old, follower.texts[path], ours, by_line)
        conflict.reasons = [
            f"{d.detail} (in {d.where})" if d.where else d.detail for d in merged.ambiguities
        ]
        in_file = [replace(note, path=path) for note in merged.resolutions]
        if not merged.ambiguities:
            settled[path] = merged.text
            notes += in_file
            if not in_file and not follower.moves:
                notes.append(Note("neighbour", path, "", "upstream changed neighbouring lines"))
        elif merged.text and not follower.moves:
            conflict.partly_merged = merged.text
            notes += in_file

    if follower.moves and not all(c.unmerged.path in settled for c in conflicts):
        # Half of a move would leave the change in two places: the markers and its new home.
        for conflict in conflicts:
            conflict.reasons = conflict.reasons or list(conflict.unmerged.messages)
            conflict.reasons += [
                f"`{'.'.join(move.old)}` moved to {move}"
                for move in follower.moves
                if move.old_path == conflict.old_path
            ]
        return {}
    result.notes, result.moves = notes, follower.moves
    modes = repository.entries(result.tree, *settled) if settled else {}
    return {
        path: None if text is None else Entry(modes[path].mode, repository.store(text))
        for path, text in settled.items()
    }


def _is_absorbed(index: Index, onto: str, merged: str, unmerged_paths: list[UnmergedPath]) -> bool:
    """Whether upstream has the whole patch, and git was put off only by changes beside it."""
    repository = index.repository
    if not all(_is_python(unmerged) and unmerged.upstream for unmerged in unmerged_paths):
        return False
    if index.put(merged, {unmerged.path: unmerged.upstream for unmerged in unmerged_paths}) != onto:
        return False
    for unmerged in unmerged_paths:
        old, upstream, ours = (repository.content(entry) for entry in unmerged.stages)
        retried = merge.merge(
            old, upstream, ours, partial(three_way.merge_lines, repository), absorb=True
        )
        if retried.ambiguities or retried.text != upstream:
            return False
    return True


def _leaves_only_prose(
    repository: Repository, base: str, ours: str, onto: str, merged: str
) -> bool:
    """Whether upstream has all of the patch's code, and only words it differently.

    A docstring that the patch alone changed or added is worth keeping the patch for.
    """
    left = delta.between(repository, onto, merged)
    if not all(f.is_python and f.old and f.new and f.old.mode == f.new.mode for f in left):
        return False
    if not all(f.path == f.old_path and prose.is_same_code(f.before, f.after) for f in left):
        return False
    original = delta.between(repository, base, ours)
    if all(prose.is_same_code(file.before, file.after) for file in original):
        return False
    untouched = {text for file in original for text in prose.docstrings(file.before)}
    for file in left:
        theirs, result = prose.docstrings(file.before), prose.docstrings(file.after)
        if len(result) > len(theirs) or untouched & ({*theirs} - {*result}):
            return False
    return True
