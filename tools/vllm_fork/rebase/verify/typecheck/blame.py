"""Which patch of a series a fault belongs to."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from vllm_fork.rebase.verify.typecheck import interfaces
from vllm_fork.rebase.verify.typecheck.faults import Fault
from vllm_fork.series.delta import FileDelta


@dataclass(frozen=True)
class CarriedPatch:
    """A patch as it was, and as it is now that it leads to `tree`."""

    old: list[FileDelta]
    new: list[FileDelta]
    tree: str
    unmerged: list[str]
    """The old paths of its files that are in conflict, and so are not in `new`."""

    @cached_property
    def changed_names(self) -> set[str]:
        return interfaces.compare(self.new).names


def authors(patches: Sequence[CarriedPatch], fault: Fault) -> tuple[list[int], bool]:
    """Return the patches that wrote a fault's lines, and whether upstream wrote any of them.

    A line that a patch only edited, leaving the faulty code in it, is traced further back.
    """
    found, path, lines = [], fault.path, set(fault.lines)
    for number in reversed(range(len(patches))):
        file = next((each for each in patches[number].new if each.path == path), None)
        if file is None:
            continue
        earlier = {_line_before(file, line, fault.code.encode()) for line in lines}
        if None in earlier or (earlier and _removes_within(file, lines)):
            found.append(number)
        path, lines = file.old_path, {line for line in earlier if line is not None}
    return found[::-1], bool(lines)


def culprit(patches: Sequence[CarriedPatch], fault: Fault, is_in: Callable[[str], bool]) -> int:
    """Return the first patch after which the fault is there. `is_in` asks ty about a tree.

    Only a patch that wrote the code or changed a name in it is a suspect, and one suspect needs no
    run of ty. With none, as when a type has changed further away, the whole series is bisected.
    """
    writers, is_upstreams = authors(patches, fault)
    first = 0 if is_upstreams or not writers else writers[0]
    changers = [n for n in range(first, len(patches)) if patches[n].changed_names & fault.names]
    suspects = sorted({*writers, *changers}) or [n for n, p in enumerate(patches) if p.new]
    if not suspects:
        return len(patches) - 1
    last = len(suspects) - 1
    return suspects[bisect.bisect(suspects, False, hi=last, key=lambda n: is_in(patches[n].tree))]


def _line_before(file: FileDelta, line: int, code: bytes) -> int | None:
    """A line's number before the patch, or None if the patch wrote it."""
    shift = 0
    for hunk in file.hunks:
        start = hunk.new_start + (not hunk.added)  # A deletion's header names the line above it.
        if line < start:
            break
        if line < start + len(hunk.added):
            is_edit = code in hunk.added[line - start]
            kept = (n for n, text in enumerate(hunk.removed) if is_edit and code in text)
            return next((hunk.old_start + n for n in kept), None)
        shift += len(hunk.removed) - len(hunk.added)
    return line + shift


def _removes_within(file: FileDelta, lines: set[int]) -> bool:
    first, last = min(lines), max(lines)
    return any(first <= hunk.new_start < last for hunk in file.hunks if not hunk.added)
