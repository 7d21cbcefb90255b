"""Whether each hunk is still in the function or container that it was written for."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from vllm_fork.patchset.diff import Hunk
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import Definition, name_of
from vllm_fork.pysource.parsing import parse
from vllm_fork.rebase.finding import Finding
from vllm_fork.rebase.moves import Move
from vllm_fork.series.delta import FileDelta

Chain = tuple[str, ...]
"""From the outermost class or function inwards, through branches, calls and keys."""


def misplaced(
    old: list[FileDelta], new: list[FileDelta], moves: Sequence[Move]
) -> tuple[list[Finding], list[Finding]]:
    """Return the hunks that are elsewhere now, and those whose surroundings were only renamed.

    A hunk is found again by its most telling line. If that line is gone, then a merge by syntax
    rewrote it, or upstream has it already.
    """
    places = defaultdict(list)
    for file in new:
        for hunk in file.hunks:
            for sign, line, number in _lines(hunk):
                places[sign, line].append((file, number))
    problems, renames = [], []
    touched = {file.path for file in new}
    settled = {(file.path, file.old, file.new) for file in new}
    for file in old:
        homes = {file.path} | {move.path for move in moves if move.old_path == file.path}
        homes |= {each.path for each in new if file.path not in touched} - {f.path for f in old}
        if not file.old or (file.path, file.old, file.new) in settled:
            continue
        for hunk in file.hunks:
            sign, line, number = _anchor_line(file, hunk)
            found = [(f, n) for f, n in places[sign, line] if f.path in homes]
            if not found or line[:1] in (b"", b"#"):
                continue
            text = _text(file, sign)
            was = chain_at(text, number)
            now = [(f, n, chain_at(_text(f, sign), n)) for f, n in found]
            kept = [(f, n) for f, n, chain in now if chain == _after_moves(was, file, f, moves)]
            renamed = [
                each
                for each in now
                if not kept and _is_renamed(was, text, each[2], _text(each[0], sign))
            ]
            home, at, chain = (*kept[0], was) if kept else (renamed or now)[0]
            places[sign, line].remove((home, at))
            if not kept:
                detail = f"a hunk that was written for {_title(was)} is now in {_title(chain)}"
                if renamed:
                    renames.append(
                        Finding("renamed", home.path, "", f"{detail}, its new form upstream")
                    )
                else:
                    problems.append(Finding("misplaced", home.path, "", f"{detail} (line {at})"))
    return problems, renames


def chain_at(text: bytes, line: int) -> Chain:
    """Return the labels of what surrounds a line and began above it."""
    chain: list[str] = []
    node: ast.AST | None = parse(text)
    while node:
        inner = (pair for pair in _children(node) if _holds(pair[1], line))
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


def _anchor_line(file: FileDelta, hunk: Hunk) -> tuple[str, bytes, int]:
    """Code before comments, and a rare line before one that a diff could pair differently."""

    def score(candidate: tuple[str, bytes, int]) -> tuple[bool, bool, bool, bool, int]:
        sign, line, number = candidate
        is_rare = _text(file, sign).count(line) == 1
        return bool(line.strip(b"()[]{},:")), sign == "+", line[:1] != b"#", is_rare, -number

    return max(list(_lines(hunk))[:200], key=score)


def _text(file: FileDelta, sign: str) -> bytes:
    return file.after if sign == "+" else file.before


def _after_moves(chain: Chain, old: FileDelta, new: FileDelta, moves: Sequence[Move]) -> Chain:
    for move in moves:
        if (move.old_path, move.path, move.old) == (old.path, new.path, chain[: len(move.old)]):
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
    found: Counter[Chain] = Counter()

    def visit(node: ast.AST, chain: Chain) -> None:
        children = list(_children(node))
        found.update({(*chain, label) for label, _ in children if label})
        for label, child in children:
            visit(child, (*chain, label) if label else chain)

    if module := parse(text):
        visit(module, ())
    return found


def _children(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each child, with the name that the node gives to that part of itself."""
    own = _own_label(node)
    for field, value in ast.iter_fields(node):
        for position, child in enumerate(value if isinstance(value, list) else [value]):
            if not isinstance(child, ast.AST):
                continue
            label = own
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
