"""Whether the code that git has patched is the old code, or only a look-alike.

Git calls a new file a rename if it has half the lines of one that is gone, and so does a new model
that began as a copy of another. A copy can also take the original's place in a file, or its users.
"""

import re
from collections.abc import Iterator, Sequence

from vllm_fork.pysource import modules, symbols, walking
from vllm_fork.pysource.nodes import Definition, name_of
from vllm_fork.pysource.symbols import Symbol
from vllm_fork.rebase.finding import Finding
from vllm_fork.rebase.meaning.versions import Versions
from vllm_fork.rebase.moves import Move
from vllm_fork.rebase.whereabouts import Whereabouts
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import encode


def renames(versions: Versions, moves: Sequence[Move]) -> Iterator[tuple[FileDelta, FileDelta]]:
    """Yield each file of the patch whose hunks git has put under another path, before and after."""
    known = {file.path for file in versions.old} | {move.path for move in moves}
    strangers = [file for file in versions.new if file.old and file.path not in known]
    for file in versions.old:
        if strangers and file.old and not versions.merged.has_file(file.path):
            best = max(strangers, key=lambda other: len(_lines(file) & _lines(other)))
            if _lines(file) & _lines(best):
                yield file, best


def unfounded_renames(versions: Versions, moves: Sequence[Move]) -> list[Finding]:
    """Return a problem for each rename that the definitions and their users do not bear out."""
    where, findings = versions.upstream_moves, []
    for old, new in renames(versions, moves):
        if doubt := _doubt(where, old, new):
            detail = f"git took it for {old.path} renamed, but {doubt}"
            findings.append(Finding("look-alike", new.path, "", detail))
    return findings


def bypassed(versions: Versions, moves: Sequence[Move]) -> list[Finding]:
    """Return a problem for each patched definition whose users now get an unpatched one."""
    where, findings = versions.upstream_moves, []
    followers = {(move.old_path, move.old[0]) for move in moves}
    patched = {
        Symbol(modules.name_of_file(file.path), (name,))
        for file in versions.new
        for name in _patched(file)
    }
    for file in (each for each in versions.old if versions.upstream.has_file(each.path)):
        for name in sorted(_patched(file)):
            symbol = Symbol(modules.name_of_file(file.path), (name,))
            if (file.path, name) in followers or not where.namesakes(symbol):
                continue
            is_here = symbols.resolve(where.new, symbol) == symbol
            places = set(where.by_importers(symbol)) if is_here else where.of(symbol)
            if places - patched and any(each.path == file.path for each in versions.new):
                detail = f"its users are now led to `{min(places - patched)}`, which is not patched"
                findings.append(Finding("look-alike", file.path, name, detail))
    return findings


def _doubt(where: Whereabouts, old: FileDelta, new: FileDelta) -> str | None:
    module, home = modules.name_of_file(old.path), modules.name_of_file(new.path)
    patched, had, has = _patched(old), _defined(old.before), _defined(new.before)
    led = {name: where.of(Symbol(module, (name,))) for name in sorted(patched or had)}
    arrived = {name for name, places in led.items() if home in {p.module for p in places}}
    for name, places in led.items():
        if places and name not in arrived and (patched or not arrived):
            return f"the users of `{name}` are now led to `{min(places)}`"
    if arrived and patched <= arrived:
        return None
    successors = [name for name in has if name not in had]
    lost = [
        name
        for name in had
        if not symbols.resolve(where.new, Symbol(home, (name,)))
        and name not in arrived
        and not any(_is_used_instead(where, module, name, home, other) for other in successors)
    ]
    classes = [name for name in had if had[name]]
    is_other_file = not arrived and any(
        2 * len({*lost} & {*names}) > len(names) for names in (classes, had)
    )
    if missing := [name for name in lost if name in patched] or (lost if is_other_file else []):
        return f"it has no `{missing[0]}`, and no import or caller of that leads here"
    return None


def _is_used_instead(where: Whereabouts, module: str, name: str, home: str, other: str) -> bool:
    """Whether a line that used `name` is the same now, but for using `other` from `home`."""
    word = re.compile(rb"\b%b\b" % encode(name))
    for change in where.importers(module):
        before, after = (where.repository.content(e) for e in (change.old, change.new))
        lines = {line for line in before.split(b"\n") if word.search(line)}
        code = {
            line for line in lines if b"import " not in line and line.strip(b" ,") != encode(name)
        }
        if {word.sub(encode(other), line) for line in code} & {*after.split(b"\n")}:
            uses = symbols.foreign_uses(after, modules.package_of(change.path))
            if Symbol(home, (other,)) in (symbols.resolve(where.new, use) for use in uses):
                return True
    return False


def _patched(file: FileDelta) -> set[str]:
    """The top-level definitions of upstream's that hold a hunk."""
    places = [(file.after, hunk.new_start) for hunk in file.hunks if hunk.added]
    places += [(file.before, hunk.old_start) for hunk in file.hunks if hunk.removed]
    around = (node for text, line in places for node in walking.definitions_at(text, line)[:1])
    return {str(name_of(node)) for node in around} & _defined(file.before).keys()


def _defined(text: bytes) -> dict[str, bool]:
    """A file's functions and classes, each with whether it is a class."""
    statements = (statement for statement, _ in modules.top_level(text))
    return {n.name: hasattr(n, "bases") for n in statements if isinstance(n, Definition)}


def _lines(file: FileDelta) -> set[bytes]:
    return {line for hunk in file.hunks for line in hunk.lines}
