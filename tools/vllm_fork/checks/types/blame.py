"""Which patch of a series a fault belongs to."""

import bisect
import re
from collections.abc import Callable, Sequence

from vllm_fork.checks import interfaces
from vllm_fork.checks.change import Change
from vllm_fork.checks.types.faults import Fault
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import decode

_HEADING = re.compile(rb"(?:def|class) +(\w+)")


def authors(patches: Sequence[Change], fault: Fault) -> tuple[list[int], bool]:
    """Return the patches that wrote a fault's lines, and whether upstream wrote any of them.

    A line that a patch only edited, leaving the faulty code in it, is traced further back.
    """
    writers, path, lines = [], fault.path, set(fault.lines)
    for number in reversed(range(len(patches))):
        file = next((delta for delta in patches[number].new_files if delta.path == path), None)
        if file is None:
            continue
        earlier = {_line_before(file, line, fault.code.encode()) for line in lines}
        if None in earlier or (earlier and _removes_within(file, lines)):
            writers.append(number)
        path, lines = file.old_path, {line for line in earlier if line is not None}
    return writers[::-1], bool(lines)


def culprit(patches: Sequence[Change], fault: Fault, is_in: Callable[[Change], bool]) -> int:
    """Return the first patch after which the fault is there. `is_in` asks ty about one.

    Only a patch that wrote the code or changed a name in it is a suspect, and one suspect needs no
    run of ty. With none, as when a type has changed further away, the whole series is bisected.
    """
    writers, is_upstreams = authors(patches, fault)
    first = 0 if is_upstreams or not writers else writers[0]
    if first == len(patches) - 1:
        return first
    changers = [n for n in range(first, len(patches)) if _changes_a_name(patches[n], fault)]
    suspects = sorted({*writers, *changers}) or [n for n, p in enumerate(patches) if p.new_files]
    if not suspects:
        return len(patches) - 1
    last = len(suspects) - 1
    return suspects[bisect.bisect(suspects, False, hi=last, key=lambda n: is_in(patches[n]))]


def _changes_a_name(patch: Change, fault: Fault) -> bool:
    """Only a file that has the name in a hunk or as a heading is worth parsing.

    Nearly every file has an `__init__`, and a change to one counts as a change to its class.
    """
    names = fault.names - {"__init__"}
    for file in patch.new_files:
        lines = b"\n".join(line for hunk in file.hunks for line in hunk.lines)
        words = {*re.findall(r"\w+", f"{file.old_path} {decode(lines)}")}
        words.update(map(decode, _HEADING.findall(file.before)))
        if words & names and interfaces.compare([file]).names & names:
            return True
    return False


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
