"""Whether each name on the patch's lines still refers to the same thing."""

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from vllm_fork.checks import look_alikes
from vllm_fork.checks.change import Change
from vllm_fork.checks.finding import Finding
from vllm_fork.merge.moves import Move
from vllm_fork.pysource import modules, symbols, walking
from vllm_fork.pysource.modules import Availability, Modules
from vllm_fork.pysource.nodes import Definition, Function, bound, evaluated
from vllm_fork.pysource.symbols import Symbol
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import encode

_CONSTANT = (
    ast.Constant | ast.Tuple | ast.UnaryOp | ast.BinOp | ast.operator | ast.unaryop | ast.Load
)
_OF_THE_FILE = ("__file__", "__name__", "__package__", "globals")
_OF_THE_CLASS = ("__class__", "super")
_SPECIAL = (*_OF_THE_FILE, *_OF_THE_CLASS)


@dataclass(frozen=True)
class _Use:
    """One name on a line that the patch adds."""

    file: FileDelta
    name: str
    line: int
    around: tuple[ast.AST, ...]

    @cached_property
    def place(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.around if isinstance(node, Definition))

    @cached_property
    def function(self) -> Function | None:
        """The function of which it is a variable, if any."""
        functions = (node for node in reversed(self.around) if isinstance(node, Function))
        return next((function for function in functions if self.name in _variables(function)), None)

    @property
    def is_set_by_upstream(self) -> bool:
        lines = _variables(self.function)[self.name] if self.function else []
        return not all(_is_added(self.file, line) for line in lines)

    def origin(self, tree: Modules) -> Symbol | None:
        scope = next((n for n in self.around if isinstance(n, Function)), ast.Pass())
        return symbols.resolve_within(tree, self.file.path, scope, (self.name,))

    def availability(self, tree: Modules) -> Availability:
        return tree.availability(modules.name_of_file(self.file.path), self.name)


def check(change: Change) -> Iterator[Finding]:
    """Yield a problem for each name that means something else since the merge."""
    if change.moves is not None:
        yield from _rebound(change, change.moves)
        yield from _left_behind(change)


def _rebound(change: Change, moves: Sequence[Move]) -> list[Finding]:
    """Return a problem for each name that something else has taken over where the hunk now is."""
    settled = {(file.path, file.new) for file in change.old_python}
    changed = [file for file in change.new_python if (file.path, file.new) not in settled]
    renamed = {old.path: new.path for old, new in look_alikes.renames(change, moves)}
    earlier: dict[tuple[str, tuple[str, ...], str], list[_Use]] = defaultdict(list)
    for file in change.old_python if changed else []:
        for use in _uses(file):
            path, place = renamed.get(file.path, file.path), use.place
            for move in moves:
                if (move.old_path, move.old) == (file.path, use.place[: len(move.old)]):
                    path, place = move.path, move.new + use.place[len(move.old) :]
                elif (move.old_path, move.old) == (file.path, _table(use)):
                    path = move.path
            earlier[path, place, use.name].append(use)
    findings = []
    for file in changed:
        for now in _uses(file):
            for was in earlier.pop((file.path, now.place, now.name), [])[:1]:
                if difference := _difference(change, was, now, was.file.path in renamed):
                    wording, *names = difference
                    facts = tuple(map(str, (now.name, *names)))
                    message, where = f"`{{}}` {wording}".format(*facts), ".".join(now.place)
                    findings.append(
                        Finding(
                            "rebound", file.path, message, facts, where=where, lines=(now.line,)
                        )
                    )
    return findings


def _left_behind(change: Change) -> list[Finding]:
    """Return a problem for each user of a patched name that has moved to where it is unpatched."""
    findings: list[Finding] = []
    for file in change.old_python:
        module = modules.name_of_file(file.path)
        if change.merged.source(module) in (None, file.after):
            continue
        statements = [statement for statement, _ in modules.top_level(file.after)]
        gone = [
            node
            for node in statements
            if isinstance(node, Definition)
            and not symbols.definition(change.merged, Symbol(module, (node.name,)))
        ]
        patched = {name for node in statements for name in _bound_on(node, file.added_lines)}
        for user in gone:
            for name in sorted(patched & _read_by(user) - {user.name}):
                findings += _unpatched_uses(change, Symbol(module, (user.name,)), name)
    return findings


def _unpatched_uses(change: Change, user: Symbol, name: str) -> Iterator[Finding]:
    patched = symbols.resolve(change.merged, Symbol(user.module, (name,)))
    for place in sorted(change.tracker.locate(user)) if patched else []:
        node, path = symbols.definition(change.merged, place), change.merged.path(place.module)
        if node and path and name in _read_by(node):
            meaning = symbols.resolve_within(change.merged, path, node, (name,))
            if meaning and meaning != patched:
                facts = name, str(meaning), str(patched)
                message = "it moved here, where `{}` is `{}` and not the patch's `{}`".format(
                    *facts
                )
                yield Finding("rebound", path, message, facts, where=".".join(place.name))


def _difference(
    change: Change, was: _Use, now: _Use, is_renamed: bool
) -> tuple[str, *tuple[object, ...]] | None:
    """How the name's meaning has changed: the words that follow it, and what goes in them."""
    before = None if was.function else was.origin(change.ours)
    if not (was.function or before or hasattr(builtins, was.name) or was.name in _SPECIAL):
        return None  # It was undefined, so it had no meaning to lose.
    if now.function and now.is_set_by_upstream and not was.is_set_by_upstream:
        if not was.function:
            return "is now a variable of upstream's in `{}`", now.function.name
        if _is_interleaved(now):
            return "is now set by upstream too, in `{}`", now.function.name
    if now.function:
        return None
    after = now.origin(change.merged)
    if was.function:
        return ("was a variable, and is now `{}`", after) if after else None
    has_moved = was.file.path != now.file.path and not is_renamed
    if (has_moved and now.name in _OF_THE_FILE) or (
        was.place[:-1] != now.place[:-1] and now.name in _OF_THE_CLASS
    ):
        return ("depends on where the code is, and upstream moved it",)
    if after and not before:
        return "is now `{}`", after
    if _is_left_for_typing(change, was, now):
        return ("is now imported only for type checkers",)
    if not before or before == after or was.file.path == now.file.path:
        return None
    if is_renamed and not _is_relative(was):
        return None  # It is the same file, and its names change as they do in any other.
    if after and _is_same_thing(change, before, after):
        return None
    if after:
        return "was `{}`, and here it is `{}`", before, after
    return "was `{}`, and here it is undefined", before


def _is_same_thing(change: Change, before: Symbol, after: Symbol) -> bool:
    """Whether the one moved to the other, or they are copies that nothing can tell apart."""
    if not before.name:
        return False
    places = change.tracker.locate(before)
    if after in places:
        return True
    old, new = symbols.definition(change.ours, before), symbols.definition(change.merged, after)
    if not old or not new or ast.dump(old) != ast.dump(new):
        return False
    match old:
        case ast.Assign(value=value) | ast.AnnAssign(value=value) if value:
            is_constant = all(isinstance(n, _CONSTANT) for n in ast.walk(value))
            texts = change.ours.source(before.module), change.merged.source(after.module)
            assigned = re.compile(rb"\bglobal .*\b%b\b" % encode(before.name[-1]))
            is_constant &= not any(assigned.search(text or b"") for text in texts)
            if is_constant or before.name == ("logger",):
                return True
    return not places and not symbols.definition(change.ours, after)


def _is_left_for_typing(change: Change, was: _Use, now: _Use) -> bool:
    if b"TYPE_CHECKING" not in now.file.after or any(map(modules.is_for_typing, now.around)):
        return False
    if now.availability(change.merged) is not Availability.FOR_TYPING:
        return False
    functions = (node for node in now.around if isinstance(node, Function))
    if any(now.name in symbols.imports_in(function, "") for function in functions):
        return False
    return was.availability(change.ours) is Availability.AT_RUN_TIME


def _is_relative(use: _Use) -> bool:
    """Whether the patch itself brings the name in by a relative import."""
    paths = walking.walk(use.file.after, use.file.added_lines)
    imports = (path[-1] for path in paths if isinstance(path[-1], ast.ImportFrom))
    return any(node.level and use.name in bound(node) for node in imports)


def _is_interleaved(use: _Use) -> bool:
    """Whether one side uses the variable between two uses by the other."""
    assert use.function
    names = (node for node in ast.walk(use.function) if isinstance(node, ast.Name))
    lines = [node.lineno for node in names if node.id == use.name]
    sides = [
        _is_added(use.file, line) for line in sorted(lines + _variables(use.function)[use.name])
    ]
    return sides not in (sorted(sides), sorted(sides, reverse=True))


def _is_added(file: FileDelta, line: int) -> bool:
    return walking.has_line(file.added_lines, line)


def _uses(file: FileDelta) -> Iterator[_Use]:
    """Annotations are left out: they are seldom evaluated, and the type checker reads them."""
    for *around, node in walking.walk(file.after, file.added_lines):
        if isinstance(node, ast.Name):
            annotations = (getattr(n, f, None) for n in around for f in ("annotation", "returns"))
            if not {*annotations} & {*around, node}:
                yield _Use(file, node.id, node.lineno, tuple(around))


def _table(use: _Use) -> tuple[str, ...]:
    """The name that the top-level assignment around a use binds."""
    statement = use.around[1]
    return tuple(bound(statement))[:1] if isinstance(statement, ast.Assign | ast.AnnAssign) else ()


@lru_cache(maxsize=64)
def _variables(function: Function) -> dict[str, list[int]]:
    """The parameters and variables of a function, with the lines that set each."""
    nodes = [node for statement in function.body for node in evaluated(statement)]
    outer = {n for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for n in node.names}
    loops = (node.target for node in nodes if isinstance(node, ast.comprehension))
    hidden = {name for target in loops for name in ast.walk(target)}
    first_lines = defaultdict(list)
    for node in (*ast.iter_child_nodes(function.args), *nodes):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) if node not in hidden:
                first_lines[name].append(node.lineno)
            case ast.FunctionDef(name=name) | ast.ExceptHandler(name=str(name)):
                first_lines[name].append(node.lineno)
    return {name: lines for name, lines in first_lines.items() if name not in outer}


def _bound_on(statement: ast.stmt, lines: list[int]) -> Iterator[str]:
    parts = statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else [statement]
    return (name for part in parts if walking.is_on(part, lines) for name in bound(part))


def _read_by(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
