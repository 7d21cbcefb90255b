"""Whether what is passed or read by position still meets the same parameter, field or element."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from vllm_fork.checks.change import Change
from vllm_fork.checks.finding import Finding
from vllm_fork.pysource import modules, signatures, walking
from vllm_fork.pysource.inference import Context
from vllm_fork.pysource.modules import Modules
from vllm_fork.pysource.nodes import Definition, dotted
from vllm_fork.pysource.symbols import Symbol
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import encode

_Key = tuple[str, str, int]
"""What is called or read, the text that stands for a position in it, and which such text."""


@dataclass(frozen=True)
class _Slot:
    """One use of a position, with the names of all the positions."""

    key: _Key
    names: list[str]
    index: int
    path: str
    line: int
    is_plausible: bool = True
    """False for an unpacking into more or fewer names than there are positions."""

    @property
    def name(self) -> str:
        return self.names[self.index]


def check(change: Change) -> Iterator[Finding]:
    """Yield a problem for each position that one side uses and the other has shifted."""
    yield from _in_the_patch(change)
    yield from _in_upstream(change)


def _in_the_patch(change: Change) -> Iterator[Finding]:
    tuples = [(file.path, name) for file in change.old_python for name in _named_tuples(file.after)]
    written = {
        file.new: list(_slots(change.ours, file.path, file.added_lines, tuples))
        for file in change.old_python
    }
    ours = _grouped(slot for slots in written.values() for slot in slots)
    for file in change.new_python if ours else []:
        lines, theirs = file.added_lines, None
        if file.new in written:  # The text is the same, so only its known uses can have shifted.
            lines = sorted({slot.line for slot in written[file.new]})
        for slot in _slots(change.merged, file.path, lines, tuples):
            problem = _problem(ours[slot.key], slot)
            # In a call that both sides changed, this may be one of upstream's own arguments.
            is_ours = walking.has_line(file.added_lines, slot.line)
            if not is_ours and (problem or not ours[slot.key]):
                if theirs is None:
                    hunks = [hunk.old_start for hunk in file.hunks]
                    theirs = _grouped(_slots(change.upstream, file.path, hunks))
                problem = _problem(ours[slot.key] + theirs[slot.key], slot)
            if problem:
                yield problem


def _in_upstream(change: Change) -> Iterator[Finding]:
    """Upstream's calls to what the patch has shifted, unless the patch's author had them too."""
    patched = {file.path: set(file.added_lines) for file in change.new_python}
    shifts = {name: file for file in change.new_python for name in _shifted_by(file, change)}
    merged, names = change.merged, b"|".join(re.escape(encode(name)) for name in shifts)
    # A name, and a bracket that neither closes at once nor opens with a keyword argument.
    call = re.compile(rb"\b(?:%b)(?:\[|\(\s*+(?!\)|\*\*|\w+ *=[^=]))" % names)
    for folder in sorted({modules.top_folder(file.path) for file in shifts.values()}):
        for path in modules.mentioners(merged.repository, merged.tree, shifts, folder):
            now = [s for s in _calls(merged, path, call) if s.line not in patched.get(path, [])]
            if now:
                trees = change.ours, change.upstream
                intended = _grouped(slot for tree in trees for slot in _calls(tree, path, call))
                yield from filter(None, (_problem(intended[slot.key], slot) for slot in now))


def _shifted_by(file: FileDelta, change: Change) -> Iterator[str]:
    """The names by which callers know what the patch has given other positions."""
    module = modules.name_of_file(file.path)
    touched = {
        tuple(node.name for node in around if isinstance(node, Definition))
        for hunk in file.hunks
        if file.old and (around := walking.definitions_at(file.after, hunk.new_start))
    }
    classes = (n for n, _ in modules.top_level(file.after) if isinstance(n, ast.ClassDef))
    subclasses = {(node.name,) for node in classes if touched & {*map(dotted, node.bases)}}
    for name in filter(None, touched | subclasses):
        symbol = Symbol(module, name[:-1] if name[-1] == "__init__" else name)
        before, after = (
            signatures.positional(tree, symbol, is_bound=False)
            for tree in (change.upstream, change.merged)
        )
        if symbol.name and before != after[: len(before)]:
            yield symbol.name[-1]


def _calls(tree: Modules, path: str, call: re.Pattern[bytes]) -> Iterator[_Slot]:
    """The uses of a position on the lines where the pattern matches, definitions aside."""
    text = tree.source(modules.name_of_file(path)) or b""
    starts = (match.start() for match in call.finditer(text))
    lines = [
        text.count(b"\n", 0, at) + 1
        for at in starts
        if not text.endswith((b"def ", b"class "), 0, at)
    ]
    return _slots(tree, path, lines) if lines else iter(())


def _problem(earlier: list[_Slot], now: _Slot) -> Finding | None:
    """A position that only has another name is the same position."""
    if any(
        was.name == now.name and (was.is_plausible or was.names == now.names) for was in earlier
    ):
        return None
    earlier = [was for was in earlier if was.is_plausible]
    if not earlier:
        return None
    was, (owner, text, _) = earlier[0], now.key
    if was.name not in now.names and now.name not in was.names:
        return None
    facts = text[:50], was.name, now.name
    message = "`{}` stood for `{}` by its position, and now for `{}`".format(*facts)
    return Finding("position", now.path, message, facts, where=owner, lines=(now.line,))


def _slots(
    tree: Modules,
    path: str,
    lines: Sequence[int] | None,
    tuples: Sequence[tuple[str, str]] = (),
) -> Iterator[_Slot]:
    """The uses of a position on some lines, or with None on all.

    An object of unknown type is taken for each of the named `tuples` in turn.
    """
    module = modules.name_of_file(path)
    for nodes in walking.walk(tree.source(module) or b"", lines):
        node, context = nodes[-1], Context(tree, path, nodes)
        match node:
            case ast.Call(args=[_, *_]):
                yield from _arguments(context, node)
            case ast.MatchClass(cls=cls, patterns=[_, *_] as patterns):
                names = [ast.Name(ast.unparse(part), lineno=part.lineno) for part in patterns]
                yield from _arguments(context, ast.Call(cls, [*names], []))
            case ast.Subscript(value=value, slice=index) if (number := _integer(index)) is not None:
                yield from _reads(context, value, [(node, number)], tuples)
            case ast.Assign(targets=[ast.Tuple(elts=[*first, last] as targets)], value=value):
                if not any(isinstance(part, ast.Starred) for part in targets):
                    reads = [*((target, n) for n, target in enumerate(first)), (last, -1)]
                    for slot in _reads(context, value, reads, tuples):
                        yield replace(slot, is_plausible=len(slot.names) == len(targets))


def _arguments(context: Context, call: ast.Call) -> Iterator[_Slot]:
    callee = context.value_of(call.func)
    if callee is None:
        return
    names = signatures.positional(context.tree, callee.symbol, callee.is_bound)
    seen: Counter[str] = Counter()
    for index, argument in enumerate(call.args[: len(names)]):
        text, is_spread = ast.unparse(argument), isinstance(argument, ast.Starred)
        if is_spread and names != signatures.fields(context.tree, callee.symbol):
            return  # A wrapper's `*args` follows whatever signature it is given.
        for position in range(index, len(names) if is_spread else index + 1):
            seen[text] += 1
            key = _callee(call), text, seen[text]
            yield _Slot(key, names, position, context.path, argument.lineno)
        if is_spread:
            return


def _reads(
    context: Context,
    value: ast.expr,
    reads: list[tuple[ast.expr, int]],
    tuples: Sequence[tuple[str, str]],
) -> Iterator[_Slot]:
    known = context.value_of(value)
    guesses = [Symbol(modules.name_of_file(path), (name,)) for path, name in tuples]
    if isinstance(value, ast.Tuple) or dotted(value)[-1:] == ("shape",):
        return
    for symbol in [known.symbol] if known else guesses:
        names = signatures.elements(context.tree, symbol)
        for node, index in reads:
            if -len(names) <= index < len(names):
                key = symbol.name[-1], ast.unparse(node), 1
                yield _Slot(key, names, index, context.path, value.lineno)


def _named_tuples(text: bytes) -> Iterator[str]:
    for node, _ in modules.top_level(text) if b"NamedTuple" in text else []:
        if isinstance(node, ast.ClassDef) and signatures.is_named_tuple(node):
            yield node.name


def _callee(call: ast.Call) -> str:
    """The last name in what is called, also in Triton's `kernel[grid](…)`."""
    function = call.func.value if isinstance(call.func, ast.Subscript) else call.func
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _integer(node: ast.expr) -> int | None:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
            return -number
    return None


def _grouped(slots: Iterable[_Slot]) -> dict[_Key, list[_Slot]]:
    groups = defaultdict(list)
    for slot in slots:
        groups[slot.key].append(slot)
    return groups
