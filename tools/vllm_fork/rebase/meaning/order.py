"""Whether what the patch put in an ordered collection has kept its rank."""

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import dotted, is_unordered, name_of
from vllm_fork.rebase.finding import Finding
from vllm_fork.rebase.meaning.versions import Versions

_Label = tuple[str, ...]


@dataclass(frozen=True)
class _Ranking:
    path: str
    node: ast.AST
    members: list[str]


def outranked(versions: Versions) -> list[Finding]:
    """Return a problem for each member of the patch's that another has overtaken."""
    ours = _rankings((file.path, file.after, file.added_lines) for file in versions.old)
    if not ours:
        return []
    base = _rankings((f.path, f.before, [h.old_start for h in f.hunks]) for f in versions.old)
    merged = _rankings((file.path, file.after, file.added_lines) for file in versions.new)
    findings = []
    for label in sorted(base.keys() & ours.keys() & merged.keys()):
        if detail := _overtaking(base[label].members, ours[label].members, merged[label]):
            findings.append(Finding("order", merged[label].path, " > ".join(label), detail))
    return findings


def _overtaking(base: list[str], ours: list[str], ranking: _Ranking) -> str | None:
    merged = ranking.members
    if not (base and ours and merged):
        return None
    if ours[0] not in (base[0], merged[0]) and ours[0] in merged:
        return f"the patch puts `{ours[0][:50]}` first, and `{merged[0][:50]}` is now ahead of it"
    if isinstance(ranking.node, ast.Dict | ast.ClassDef):
        return None  # They are mostly looked up by name, so only the first place is a claim.
    if ours[-1] not in (base[-1], merged[-1]) and ours[-1] in merged:
        return f"the patch puts `{ours[-1][:50]}` last, and `{merged[-1][:50]}` now follows it"
    shared = [each for each in ours if ours.count(each) == 1 == merged.count(each)]
    for own in (each for each in shared if each not in base):
        for other in shared:
            is_ahead = ours.index(own) < ours.index(other)
            if is_ahead != (merged.index(own) < merged.index(other)):
                side = "before" if is_ahead else "after"
                return f"the patch puts `{own[:50]}` {side} `{other[:50]}`, which upstream moved"
    return None


def _rankings(files: Iterable[tuple[str, bytes, list[int]]]) -> dict[_Label, _Ranking]:
    """The ordered collections on the given lines, where the label tells them apart."""
    found = defaultdict(list)
    for path, text, lines in files:
        for nodes in walking.walk(text, lines):
            if (members := _members(nodes)) is not None:
                ranking = _Ranking(path, nodes[-1], [ast.unparse(each) for each in members])
                found[tuple(_label(nodes))].append(ranking)
    return {label: each[0] for label, each in found.items() if len(each) == 1}


def _members(nodes: tuple[ast.AST, ...]) -> list[ast.expr] | None:
    match nodes[-1]:
        case ast.List(elts=members) | ast.Tuple(elts=members) if not is_unordered(nodes[-2]):
            return None if isinstance(nodes[-2], ast.Subscript) else members
        case ast.Dict(keys=keys):
            return [key for key in keys if key]
        case ast.ClassDef(body=body):
            counted = (each for each in body if isinstance(each, ast.Assign))
            return [
                each.targets[0]
                for each in counted
                if isinstance(each.value, ast.Call) and dotted(each.value.func)[-1:] == ("auto",)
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
