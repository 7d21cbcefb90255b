"""Apply a file's hunks with all of their context, each at the one place that it can mean."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from vllm_fork.patchset.diff import Hunk
from vllm_fork.text import convention, split_lines


class Rejected(Exception):
    """Some hunks have no place in a file."""

    def __init__(self, reasons: dict[int, str]) -> None:
        self.reasons = reasons
        """By the hunk's number, counted from 1. Each follows the hunk's name in a sentence."""


class Lines:
    """A file, in which runs of lines are looked up."""

    def __init__(self, content: bytes) -> None:
        self.lines = split_lines(content)

    def has(self, run: list[bytes], start: int) -> bool:
        return 0 <= start <= len(self.lines) and self.lines[start : start + len(run)] == run

    def find(self, run: list[bytes]) -> list[int]:
        """Return each index at which the run starts. An empty run is nowhere."""
        if not run:
            return []
        rarest = min(range(len(run)), key=lambda index: len(self._indexes[run[index]]))
        starts = (index - rarest for index in self._indexes[run[rarest]])
        return [start for start in starts if self.has(run, start)]

    @cached_property
    def _indexes(self) -> defaultdict[bytes, list[int]]:
        indexes = defaultdict(list)
        for index, line in enumerate(self.lines):
            indexes[line].append(index)
        return indexes


def apply(content: bytes, hunks: list[Hunk], is_their_base: bool) -> bytes:
    """Return the file with the hunks applied, or raise `Rejected`.

    Only a file that `is_their_base` takes an insertion on the word of its line number alone.
    """
    file = Lines(content)
    reasons, placed = {}, []
    for number, hunk in enumerate(hunks, 1):
        starts = _starts(file, hunk)
        if not starts:
            reasons[number] = "does not match the file"
        elif len(starts) > 1:
            lines = ", ".join(str(start + 1) for start in starts[:5])
            reasons[number] = f"is not at line {hunk.old_start}, and fits at lines {lines} alike"
        elif content and not (hunk.old_lines or is_their_base):
            reasons[number] = "has no context by which to check its place"
        else:
            placed.append((starts[0], number, hunk))
    result: list[bytes] = []
    done = 0
    for start, number, hunk in sorted(placed):
        if start < done:
            reasons[number] = "overlaps another hunk"
        result += file.lines[done:start] + new_side(hunk)
        done = start + len(hunk.old_lines)
    if reasons:
        raise Rejected(reasons)
    return b"".join(result + file.lines[done:])


def old_side(hunk: Hunk) -> list[bytes]:
    """Return the lines that a hunk expects, with their ends."""
    return _side(hunk, b"+")


def new_side(hunk: Hunk) -> list[bytes]:
    return _side(hunk, b"-")


def context(hunk: Hunk) -> tuple[int, int]:
    """Return how many lines of context lead and trail."""
    lines = [line for line in hunk.lines if not line.startswith(b"\\")]
    return _count_context(lines), _count_context(reversed(lines))


def with_line_ends_of(content: bytes, hunks: list[Hunk]) -> list[Hunk]:
    """Give hunks back the line ends of a CRLF file, which saving the patch may have cost them."""
    has_cr = any(line.endswith(b"\r") for hunk in hunks for line in hunk.lines)
    if has_cr or not convention(content).has_crlf:
        return hunks
    converted = []
    for hunk in hunks:
        lines = []
        for line, following in itertools.pairwise([*hunk.lines, b""]):
            if line.startswith(b"\\") or following.startswith(b"\\"):
                lines.append(line)
            else:
                lines.append((line or b" ") + b"\r")
        converted.append(replace(hunk, lines=lines))
    return converted


def _starts(file: Lines, hunk: Hunk) -> list[int]:
    """Return the line that the hunk names if it fits there, or else every place that fits.

    A hunk with context on one side only was cut from that end of its file.
    """
    expected = old_side(hunk)
    leading, trailing = context(hunk)
    stated = hunk.old_range[0]
    if leading and not trailing:
        stated = len(file.lines) - len(expected)
    elif trailing and not leading and stated <= 0:
        stated = 0
    elif not file.has(expected, stated):
        return file.find(expected)
    return [stated] if file.has(expected, stated) else []


def _side(hunk: Hunk, other_sign: bytes) -> list[bytes]:
    return [
        line[1:] if following.startswith(b"\\") else line[1:] + b"\n"
        for line, following in itertools.pairwise([*hunk.lines, b""])
        if not line.startswith((other_sign, b"\\"))
    ]


def _count_context(lines: Iterable[bytes]) -> int:
    return len(list(itertools.takewhile(lambda line: line[:1] in b" ", lines)))
