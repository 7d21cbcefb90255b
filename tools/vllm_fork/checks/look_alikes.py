"""Whether the code that git has patched is the old code, or only a look-alike.

Git calls a new file a rename if it has half the lines of one that is gone, and so does a new model
that began as a copy of another. A copy can also take the original's place in a file, or its users.
"""

import re
from collections.abc import Iterator, Sequence

from vllm_fork.checks.change import Change
from vllm_fork.checks.finding import Finding
from vllm_fork.merge.moves import Move
from vllm_fork.pysource import imports, modules, symbols, walking
from vllm_fork.pysource.nodes import Definition, name_of
from vllm_fork.pysource.symbols import Symbol
from vllm_fork.pysource.tracking import SymbolTracker
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import encode


def check(change: Change) -> Iterator[Finding]:
    """Yield a problem for each hunk that has landed in a copy of its code."""
    if change.moves is not None:
        yield from _unfounded_renames(change, change.moves)
        yield from _bypassed(change, change.moves)


def renames(change: Change, moves: Sequence[Move]) -> Iterator[tuple[FileDelta, FileDelta]]:
    """Yield each file of the patch whose hunks git has put under another path, before and after."""
    known = {file.path for file in change.old_python} | {move.path for move in moves}
    at_new_paths = [file for file in change.new_python if file.old and file.path not in known]
    for file in change.old_python:
        if at_new_paths and file.old and not change.merged.has_file(file.path):
            best = max(at_new_paths, key=lambda other: len(_lines(file) & _lines(other)))
            if _lines(file) & _lines(best):
                yield file, best


def _unfounded_renames(change: Change, moves: Sequence[Move]) -> Iterator[Finding]:
    """Each rename that the definitions and their users do not bear out."""
    for old, new in renames(change, moves):
        if objection := _rename_objection(change.upstream_moves, old, new):
            wording, facts = objection
            message = f"git took it for {old.path} renamed, but {wording.format(*facts)}"
            yield Finding("look-alike", new.path, message, facts)


def _bypassed(change: Change, moves: Sequence[Move]) -> Iterator[Finding]:
    """Each patched definition whose users now get an unpatched one."""
    tracker = change.upstream_moves
    followers = {(move.old_path, move.old[0]) for move in moves}
    patched = {
        Symbol(modules.name_of_file(file.path), (name,))
        for file in change.new_python
        for name in _patched(file)
    }
    for file in (delta for delta in change.old_python if change.upstream.has_file(delta.path)):
        for name in sorted(_patched(file)):
            symbol = Symbol(modules.name_of_file(file.path), (name,))
            if (file.path, name) in followers or not tracker.same_name(symbol):
                continue
            is_here = symbols.resolve(tracker.new, symbol) == symbol
            places = set(tracker.by_importers(symbol)) if is_here else tracker.locate(symbol)
            if places - patched and any(delta.path == file.path for delta in change.new_python):
                other = str(min(places - patched))
                message = f"its users are now led to `{other}`, which is not patched"
                yield Finding("look-alike", file.path, message, (other,), where=name)


def _rename_objection(
    tracker: SymbolTracker, old: FileDelta, new: FileDelta
) -> tuple[str, tuple[str, ...]] | None:
    """Why a file is not the old one renamed: the words, and the names that go in them."""
    module, home = modules.name_of_file(old.path), modules.name_of_file(new.path)
    patched, had, has = _patched(old), _defined(old.before), _defined(new.before)
    led = {name: tracker.locate(Symbol(module, (name,))) for name in sorted(patched or had)}
    arrived = {name for name, places in led.items() if home in {p.module for p in places}}
    for name, places in led.items():
        if places and name not in arrived and (patched or not arrived):
            return "the users of `{}` are now led to `{}`", (name, str(min(places)))
    if arrived and patched <= arrived:
        return None
    successors = [name for name in has if name not in had]
    lost = [
        name
        for name in had
        if not symbols.resolve(tracker.new, Symbol(home, (name,)))
        and name not in arrived
        and not any(_is_used_instead(tracker, module, name, home, other) for other in successors)
    ]
    classes = [name for name in had if had[name]]
    is_other_file = not arrived and any(
        2 * len({*lost} & {*names}) > len(names) for names in (classes, had)
    )
    if missing := [name for name in lost if name in patched] or (lost if is_other_file else []):
        return "it has no `{}`, and no import or caller of that leads here", (missing[0],)
    return None


def _is_used_instead(tracker: SymbolTracker, module: str, name: str, home: str, other: str) -> bool:
    """Whether a line that used `name` is the same now, but for using `other` from `home`."""
    word = re.compile(rb"\b%b\b" % encode(name))
    for change in tracker.importers(module):
        before, after = (tracker.repository.content(e) for e in (change.old, change.new))
        lines = {line for line in before.split(b"\n") if word.search(line)}
        code = {
            line for line in lines if b"import " not in line and line.strip(b" ,") != encode(name)
        }
        if {word.sub(encode(other), line) for line in code} & {*after.split(b"\n")}:
            uses = imports.used_symbols(change.path, after)
            if Symbol(home, (other,)) in (symbols.resolve(tracker.new, use) for use in uses):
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
