"""Whether each hunk is still in the function or container that it was written for."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from vllm_fork.checks.change import Change
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.merge.moves import Move
from vllm_fork.patchset.diff import Hunk
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import Definition, name_of
from vllm_fork.pysource.parsing import parse
from vllm_fork.series.delta import FileDelta

Chain = tuple[str, ...]
"""From the outermost class or function inwards, through branches, calls and keys."""


@dataclass(frozen=True)
class _Place:
    """A line that the merged patch adds or removes."""

    file: FileDelta
    sign: str
    line: int


def check(change: Change) -> Iterator[Finding]:
    """Yield a problem for each hunk that is elsewhere now, and a warning if that was only renamed.

    A hunk is found again by its most telling line. If that line is gone, then a merge by syntax
    rewrote it, or upstream has it already.
    """
    if change.moves is None:
        return
    same = {(file.path, file.old, file.new) for file in change.new_python}
    old_paths = {file.path for file in change.old_python}
    new_paths = {file.path for file in change.new_python}
    places = _Places(change.new_python)
    for file in change.old_python:
        if not file.old or (file.path, file.old, file.new) in same:
            continue
        homes = {file.path} | {move.path for move in change.moves if move.old_path == file.path}
        if file.path not in new_paths:
            homes |= new_paths - old_paths
        yield from _check_file(file, sorted(homes), places, change.moves)


def _check_file(
    file: FileDelta, homes: list[str], places: "_Places", moves: Sequence[Move]
) -> Iterator[Finding]:
    counts = {sign: Counter(map(bytes.strip, _text(file, sign).split(b"\n"))) for sign in "+-"}
    strays = []
    for hunk in file.hunks:
        sign, code, line = _anchor_line(hunk, counts)
        if code[:1] in (b"", b"#"):
            continue
        was = chain_at(_text(file, sign), line)
        for home in homes:
            if same_place := places.of(home, sign, code).get(_after_moves(was, file, home, moves)):
                same_place.pop()
                break
        else:
            strays.append((sign, code, was))
    for sign, code, was in strays:
        groups = (places.of(home, sign, code) for home in homes)
        candidates = [(now, free) for group in groups for now, free in group.items() if free]
        if not candidates:
            continue
        renamed = (
            (now, free)
            for now, free in candidates
            if _is_renamed(was, _text(file, sign), now, _text(free[-1].file, sign))
        )
        new_form = next(renamed, None)
        now, free = new_form or candidates[0]
        yield _finding(was, now, free.pop(), is_renamed=new_form is not None)


def _finding(was: Chain, now: Chain, place: _Place, *, is_renamed: bool) -> Finding:
    facts, path = (" > ".join(was), " > ".join(now)), place.file.path
    message = f"a hunk that was written for {_title(was)} is now in {_title(now)}"
    if is_renamed:
        return Finding(
            "renamed", path, f"{message}, its new form upstream", facts, Severity.WARNING
        )
    return Finding("misplaced", path, message, facts, lines=(place.line,))


class _Places:
    """The changed lines of the merged patch that no hunk has been matched with yet."""

    def __init__(self, files: list[FileDelta]) -> None:
        self._by_code = defaultdict(list)
        for file in files:
            for hunk in file.hunks:
                for sign, code, line in _lines(hunk):
                    self._by_code[file.path, sign, code].append(_Place(file, sign, line))
        self._by_chain: dict[tuple[str, str, bytes], dict[Chain, list[_Place]]] = {}

    def of(self, path: str, sign: str, code: bytes) -> dict[Chain, list[_Place]]:
        """Return the places of one line of code by what surrounds them, the first place last."""
        key = path, sign, code
        if key not in self._by_chain:
            groups = self._by_chain[key] = {}
            for place in self._by_code[key]:
                text = _text(place.file, sign)
                if parse(text):  # Another check reports a file that is not Python any more.
                    groups.setdefault(chain_at(text, place.line), []).insert(0, place)
        return self._by_chain[key]


def chain_at(text: bytes, line: int) -> Chain:
    """Return the labels of what surrounds a line and began above it."""
    chain: list[str] = []
    node: ast.AST | None = parse(text)
    while node:
        inner = (pair for pair in _children(node, line) if _holds(pair[1], line))
        label, child = next(inner, (_own_label(node), None))
        if label and (isinstance(node, Definition) or getattr(node, "lineno", 0) < line):
            chain.append(label)
        node = child
    return tuple(chain)


def _lines(hunk: Hunk) -> Iterator[tuple[str, bytes, int]]:
    for sign, lines, start in (
        ("+", hunk.added, hunk.new_start),
        ("-", hunk.removed, hunk.old_start),
    ):
        yield from ((sign, line.strip(), start + n) for n, line in enumerate(lines))


def _anchor_line(hunk: Hunk, counts: dict[str, Counter[bytes]]) -> tuple[str, bytes, int]:
    """Code before comments, and a rare line before one that a diff could pair differently."""

    def score(candidate: tuple[str, bytes, int]) -> tuple[bool, bool, bool, bool, int]:
        sign, line, number = candidate
        is_rare = counts[sign][line] == 1
        return bool(line.strip(b"()[]{},:")), sign == "+", line[:1] != b"#", is_rare, -number

    return max(list(_lines(hunk))[:200], key=score)


def _text(file: FileDelta, sign: str) -> bytes:
    return file.after if sign == "+" else file.before


def _after_moves(chain: Chain, old: FileDelta, path: str, moves: Sequence[Move]) -> Chain:
    for move in moves:
        if (move.old_path, move.path, move.old) == (old.path, path, chain[: len(move.old)]):
            return move.new + chain[len(move.old) :]
    return chain


def _is_renamed(old: Chain, old_text: bytes, new: Chain, new_text: bytes) -> bool:
    """Whether the old surroundings are gone from the file, and the new ones were not there."""
    if len(old) != len(new):
        return False
    before, after = _count_chains(old_text), _count_chains(new_text)
    for depth in range(1, len(old) + 1):
        was, now = old[depth - 1], new[depth - 1]
        stayed, came = (*new[: depth - 1], was), (*old[: depth - 1], now)
        if was != now and not (
            after[stayed] < before[old[:depth]] and before[came] < after[new[:depth]]
        ):
            return False
    return True


@lru_cache(maxsize=4)
def _count_chains(text: bytes) -> Counter[Chain]:
    counts: Counter[Chain] = Counter()

    def visit(node: ast.AST, chain: Chain) -> None:
        children = list(_children(node))
        counts.update({(*chain, label) for label, _ in children if label})
        for label, child in children:
            visit(child, (*chain, label) if label else chain)

    if module := parse(text):
        visit(module, ())
    return counts


def _children(node: ast.AST, line: int | None = None) -> Iterator[tuple[str, ast.AST]]:
    """Each child, or those near a line, with the name that the node gives to that part."""
    node_label = _own_label(node)
    for field, value in ast.iter_fields(node):
        children = value if isinstance(value, list) else [value]
        for position in walking.near(children, line, line) if line else range(len(children)):
            child = children[position]
            if not isinstance(child, ast.AST):
                continue
            label = node_label
            if isinstance(node, ast.Dict):
                key = node.keys[position]
                label = f"[{ast.unparse(key)}]" if key and field == "values" else ""
            elif isinstance(node, ast.If) and field == "orelse":
                label = (
                    ""
                    if isinstance(child, ast.If) and child.col_offset == node.col_offset
                    else "else"
                )
            elif field in ("orelse", "finalbody") and isinstance(node, ast.stmt):
                label = "else" if field == "orelse" else "finally"
            elif field in ("handlers", "func"):
                label = ""
            yield label, child


def _own_label(node: ast.AST) -> str:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.Assign() | ast.AnnAssign() | ast.keyword() | ast.ImportFrom():
            return name_of(node) or ""
        case ast.Call():
            return f"{_shortened(node.func)}()"
        case ast.If() | ast.While():
            return f"{type(node).__name__.lower()} {_shortened(node.test)}"
        case ast.For() | ast.AsyncFor():
            return f"for {_shortened(node.target)}"
        case ast.With() | ast.AsyncWith():
            return f"with {_shortened(node.items[0].context_expr)}"
        case ast.Try():
            return "try"
        case ast.ExceptHandler():
            return f"except {_shortened(node.type)}" if node.type else "except"
        case ast.match_case():
            return f"case {_shortened(node.pattern)}"
    return ""


def _shortened(node: ast.AST) -> str:
    return ast.unparse(node)[:80]


def _holds(node: ast.AST, line: int) -> bool:
    if hasattr(node, "lineno"):
        return walking.is_on(node, [line])
    return any(_holds(child, line) for child in ast.iter_child_nodes(node))


def _title(chain: Chain) -> str:
    return f"`{' > '.join(chain)}`" if chain else "the top of the module"
