"""Whether what the patch put in an ordered collection has kept its rank."""

import ast
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vllm_fork.checks.change import Change
from vllm_fork.checks.finding import Finding
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import dotted, is_unordered, name_of

_Label = tuple[str, ...]


@dataclass(frozen=True)
class _Ranking:
    path: str
    node: ast.AST
    members: list[str]


def check(change: Change) -> Iterator[Finding]:
    """Yield a problem for each member of the patch's that another has overtaken."""
    edited = [file for file in change.old_python if file.old]
    ours = _rankings((file.path, file.after, file.added_lines) for file in edited)
    if change.moves is None or not ours:
        return
    base = _rankings((f.path, f.before, [hunk.old_start for hunk in f.hunks]) for f in edited)
    merged = _rankings((file.path, file.after, file.added_lines) for file in change.new_python)
    for label in sorted(base.keys() & ours.keys() & merged.keys()):
        if overtaking := _overtaking(base[label].members, ours[label].members, merged[label]):
            wording, *members = overtaking
            facts = tuple(member[:50] for member in members)
            where = " > ".join(label)
            yield Finding("order", merged[label].path, wording.format(*facts), facts, where=where)


def _overtaking(base: list[str], ours: list[str], ranking: _Ranking) -> tuple[str, str, str] | None:
    """The words for what has happened, the patch's member, and the one that has passed it."""
    merged = ranking.members
    if not (base and ours and merged):
        return None
    if ours[0] not in (base[0], merged[0]) and ours[0] in merged:
        return "the patch puts `{}` first, and `{}` is now ahead of it", ours[0], merged[0]
    if isinstance(ranking.node, ast.Dict | ast.ClassDef):
        return None  # They are mostly looked up by name, so only the first place is a claim.
    if ours[-1] not in (base[-1], merged[-1]) and ours[-1] in merged:
        return "the patch puts `{}` last, and `{}` now follows it", ours[-1], merged[-1]
    old_ranks, new_ranks, known = _ranks(ours), _ranks(merged), set(base)
    shared = [member for member in old_ranks if member in new_ranks]
    if shared == sorted(shared, key=new_ranks.__getitem__):
        return None
    for added in (member for member in shared if member not in known):
        for other in shared:
            is_ahead = old_ranks[added] < old_ranks[other]
            if is_ahead != (new_ranks[added] < new_ranks[other]):
                side = "before" if is_ahead else "after"
                return f"the patch puts `{{}}` {side} `{{}}`, which upstream moved", added, other
    return None


def _ranks(members: list[str]) -> dict[str, int]:
    """The position of each member that is there once."""
    counts = Counter(members)
    return {member: rank for rank, member in enumerate(members) if counts[member] == 1}


def _rankings(files: Iterable[tuple[str, bytes, list[int]]]) -> dict[_Label, _Ranking]:
    """The ordered collections on the given lines, where the label tells them apart."""
    by_label = defaultdict(list)
    for path, text, lines in files:
        for nodes in walking.walk(text, lines):
            if (members := _members(nodes)) is not None:
                ranking = _Ranking(path, nodes[-1], [ast.unparse(member) for member in members])
                by_label[tuple(_label(nodes))].append(ranking)
    return {label: same[0] for label, same in by_label.items() if len(same) == 1}


def _members(nodes: tuple[ast.AST, ...]) -> list[ast.expr] | None:
    match nodes[-1]:
        case ast.List(elts=members) | ast.Tuple(elts=members) if not is_unordered(nodes[-2]):
            return None if isinstance(nodes[-2], ast.Subscript) else members
        case ast.Dict(keys=keys):
            return [key for key in keys if key]
        case ast.ClassDef(body=body):
            counted = (statement for statement in body if isinstance(statement, ast.Assign))
            return [
                statement.targets[0]
                for statement in counted
                if isinstance(statement.value, ast.Call)
                and dotted(statement.value.func)[-1:] == ("auto",)
            ] or None
    return None


def _label(nodes: tuple[ast.AST, ...]) -> Iterator[str]:
    for parent, node in itertools.pairwise(nodes):
        if isinstance(parent, ast.Dict) and node in parent.values:
            key = parent.keys[parent.values.index(node)]
            yield ast.unparse(key) if key else "**"
        elif isinstance(parent, ast.List | ast.Tuple):
            yield "[]"
        if name := name_of(node):
            yield name
