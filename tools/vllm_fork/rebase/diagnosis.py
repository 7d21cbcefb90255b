"""Why a patch stopped, in one sentence with its evidence."""

import enum
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vllm_fork import console
from vllm_fork.git import Repository
from vllm_fork.pysource import modules, symbols, walking
from vllm_fork.pysource.nodes import Definition, Name, bound
from vllm_fork.pysource.symbols import Symbol
from vllm_fork.rebase import upstream_changes, upstreamed
from vllm_fork.rebase.auto_resolve import Conflict
from vllm_fork.rebase.carry import Step
from vllm_fork.rebase.whereabouts import Whereabouts
from vllm_fork.series import delta
from vllm_fork.text import decode


class Cause(enum.StrEnum):
    REWRITTEN = "rewritten"
    DELETED = "deleted"
    ADOPTED = "adopted"
    BROKEN = "broken"
    DEPENDENT = "dependent"


@dataclass(frozen=True)
class Fate:
    """Where one name of a deleted file has gone."""

    name: str
    paths: list[str]
    sure: bool
    """Whether an import or a caller leads there. If not, the paths only have a namesake."""


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    sentence: str
    fates: dict[str, list[Fate]] = field(default_factory=dict)
    """For each deleted file, its names. Those that the patch changes come first."""


def of(repository: Repository, step: Step, earlier: Sequence[Step], other_side: str) -> Diagnosis:
    """Return why a step stopped. `other_side` is the subject of the sentence."""
    where = Whereabouts(repository, step.original.base, step.parent)
    deleted = [c for c in step.conflicts if c.unmerged.base and not c.unmerged.upstream]
    fates = {conflict.unmerged.path: _fates(where, conflict) for conflict in deleted}
    adoption = [each.detail for each in step.warnings if each.kind == "seems-merged"]
    if deleted:
        path = deleted[0].unmerged.path
        names = f": {in_words(fates[path][:1])}" if fates[path] else ""
        return Diagnosis(Cause.DELETED, f"{other_side} deleted {path}{names}.", fates)
    if needed := _needed_patch(repository, step, earlier):
        return Diagnosis(Cause.DEPENDENT, f"It builds on {needed}, which is in conflict.")
    if adoption:
        evidence = upstreamed.evidence_in(adoption[0])
        return Diagnosis(Cause.ADOPTED, f"{other_side} seems to have adopted this: {evidence}.")
    if step.conflicts:
        cause, what = _change(where, step.conflicts[0])
        return Diagnosis(cause, f"{other_side} {what}.")
    problem = step.problems[0]
    return Diagnosis(Cause.BROKEN, f"It merges, but is broken in {problem.path}: {problem.detail}.")


def in_words(fates: list[Fate]) -> str:
    """Return a clause for names that have all gone to one place."""
    names, paths = ", ".join(f"`{fate.name}`" for fate in fates), " or ".join(fates[0].paths[:3])
    if not paths:
        return f"{names} {'is' if len(fates) == 1 else 'are'} gone"
    if fates[0].sure:
        return f"{names} moved to {paths}"
    return f"{names} may have moved to {paths}, though no import or caller leads there"


def _change(where: Whereabouts, conflict: Conflict) -> tuple[Cause, str]:
    """What the other side did to a file that it still has."""
    unmerged, path = conflict.unmerged, conflict.unmerged.path
    if not unmerged.base:
        return Cause.REWRITTEN, f"has put something of its own at {path}"
    if not unmerged.ours:
        return Cause.REWRITTEN, f"rewrote {path}, which the patch deletes or renames"
    hunks = upstream_changes.touching(where.repository, conflict)
    if not hunks:
        return Cause.REWRITTEN, f"rewrote {path} in a way that git cannot merge by lines"
    names = _patched(where.repository, conflict)
    module = modules.name_of_file(conflict.old_path)
    for name in names:
        old, new = (Symbol(each, name) for each in (module, modules.name_of_file(path)))
        if symbols.definition(where.old, old) and not symbols.definition(where.new, new):
            fate = _fate(where, old)
            if fate.sure:
                moved = f"{in_words([fate])}, where the patch cannot follow"
                return Cause.REWRITTEN, f"rewrote {path}: {moved}"
            hint = (
                f": {in_words([fate])}"
                if fate.paths
                else ", and no import or caller leads to a successor"
            )
            return Cause.DELETED, f"deleted `{fate.name}` from {path}{hint}"
    reasons = " ".join(conflict.reasons)
    named = [name for name in names if re.search(rf"\b{name[-1]}\b", reasons)] or names
    place = f"`{'.'.join(named[0])}` in {path}" if named else path
    removed, added = sum(len(h.removed) for h in hunks), sum(len(h.added) for h in hunks)
    counts = f"removed {console.count(removed, 'line')} and added {added}"
    counts = counts if removed else f"added {console.count(added, 'line')}"
    return Cause.REWRITTEN, f"rewrote {place}: it {counts} where the patch edits that file"


def _patched(repository: Repository, conflict: Conflict) -> list[Name]:
    """The innermost class, method or function around each of the patch's hunks in a file."""
    base, _, ours = conflict.unmerged.stages
    if not (base and ours and delta.is_python(conflict.old_path, base)):
        return []
    names = []
    for hunk in delta.of_blobs(repository, base, ours):
        entry, line = (base, hunk.old_start) if hunk.removed else (ours, hunk.new_start)
        around = walking.definitions_at(repository.content(entry), line)
        names.append(tuple(node.name for node in around if isinstance(node, Definition))[:2])
    return list(dict.fromkeys(filter(None, names)))


def _fates(where: Whereabouts, conflict: Conflict) -> list[Fate]:
    if not delta.is_python(conflict.old_path, conflict.unmerged.base):
        return []
    defined = list(_top_level_names(where.repository.content(conflict.unmerged.base)))
    patched = [name[0] for name in _patched(where.repository, conflict) if name[0] in defined]
    module = modules.name_of_file(conflict.old_path)
    return [_fate(where, Symbol(module, (name,))) for name in dict.fromkeys([*patched, *defined])]


def _top_level_names(text: bytes) -> Iterator[str]:
    """Functions, classes and constants."""
    for statement, _ in modules.top_level(text):
        if isinstance(statement, Definition):
            yield statement.name
        elif not hasattr(statement, "names"):
            yield from filter(str.isupper, bound(statement))


def _fate(where: Whereabouts, symbol: Symbol) -> Fate:
    paths = sorted({where.new.path(place.module) or str(place) for place in where.of(symbol)})
    return Fate(".".join(symbol.name), paths or where.namesakes(symbol), sure=bool(paths))


def _needed_patch(repository: Repository, step: Step, earlier: Sequence[Step]) -> str | None:
    """An earlier patch in conflict, whose missing lines or names are all that stops this one."""
    lacking = {
        (conflict.old_path, line)
        for conflict in step.conflicts
        for hunk in upstream_changes.touching(repository, conflict)
        for line in (*hunk.removed, *hunk.added)
    }
    quoted = [re.findall(r"(\w+)`", problem.detail)[:1] for problem in step.problems]
    for other in reversed(earlier):
        paths = {conflict.old_path for conflict in other.conflicts}
        files = [file for file in other.original.files if file.old_path in paths]
        lines = {(f.old_path, text) for f in files for h in f.hunks for text in h.removed + h.added}
        if lacking and lacking <= lines:
            return other.patch.name
        words = {w for f in files if quoted for w in _words(f.after) - _words(f.before)}
        if quoted and all(names and names[0] in words for names in quoted):
            return other.patch.name
    return None


def _words(text: bytes) -> set[str]:
    return set(re.findall(r"\w+", decode(text)))
