"""Place hunks where GNU `patch` places them, with up to two lines of context ignored."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from vllm_fork.patchset.diff import Hunk

MAX_FUZZ = 2


class Rejected(Exception):
    """`patch` would reject these hunks, which are counted from 1."""

    def __init__(self, numbers: list[int], is_reversed: bool = False) -> None:
        self.numbers = numbers
        self.is_reversed = is_reversed


@dataclass(frozen=True)
class Placement:
    """Where a hunk went."""

    line: int
    """Of its first change, in the new file."""
    offset: int
    fuzz: int
    rivals: int
    """How many other places it fits as well, if it is not where it says."""


def apply(content: bytes, hunks: list[Hunk]) -> tuple[bytes, list[Placement]]:
    """Return what `patch` makes of a file, and where each hunk went."""
    lines = split_lines(content)
    result: list[bytes] = []
    placements, rejected, done, offset = [], [], 0, 0
    for number, hunk in enumerate(hunks, 1):
        pattern = _Pattern.of(hunk)
        for fuzz in range(min(MAX_FUZZ, pattern.context) + 1):
            if places := pattern.find(lines, offset, done, fuzz):
                break
            if number == 1 and _Pattern.of(hunk, reverse=True).find(lines, offset, done, fuzz):
                raise Rejected([number], is_reversed=True)
        if not places or places[0] + pattern.leading < done:
            rejected.append(number)
            continue
        position, offset = places[0], places[0] - pattern.start
        line = len(result) + min(position + pattern.leading, len(lines)) - done + 1
        rivals = len(places) - 1 if offset or fuzz else 0
        placements.append(Placement(max(line, 1), offset, fuzz, rivals))
        end = position + len(pattern.expected)
        for sign, text in pattern.steps:
            if sign != b" ":
                result += lines[done:position]
                done = max(done, position + (sign == b"-"))
            if sign != b"+":
                position += 1
            elif position < end and result and not result[-1].endswith(b"\n"):
                result[-1] += text  # `patch` ends an unended last line only at a hunk's end.
            else:
                result.append(text)
    if rejected:
        raise Rejected(rejected)
    result += lines[done:]
    ended = (line.removesuffix(b"\n") + b"\n" for line in result[:-1])
    return b"".join([*ended, *result[-1:]]), placements


def split_lines(content: bytes) -> list[bytes]:
    """Return the lines with their ends. Unlike for `splitlines`, a lone CR ends none."""
    return re.findall(rb"[^\n]*\n|[^\n]+", content)


@dataclass(frozen=True)
class _Pattern:
    start: int
    """The index of the line at which the hunk says it starts."""
    steps: list[tuple[bytes, bytes]]
    """Each line's sign, and its text with any line end."""

    @classmethod
    def of(cls, hunk: Hunk, reverse: bool = False) -> "_Pattern":
        signs = {b"+": b"-", b"-": b"+"} if reverse else {b"+": b"+", b"-": b"-"}
        steps = [
            (signs.get(line[:1], b" "), line[1:] + (b"" if after[:1] == b"\\" else b"\n"))
            for line, after in itertools.pairwise([*hunk.lines, b""])
            if line[:1] != b"\\"
        ]
        first = hunk.new_start if reverse else hunk.old_start
        only_adds = all(sign == b"+" for sign, _ in steps)
        return cls(first if only_adds else first - 1, steps)

    @cached_property
    def expected(self) -> list[bytes]:
        return [text for sign, text in self.steps if sign != b"+"]

    @cached_property
    def leading(self) -> int:
        return _count_context(iter(self.steps))

    @cached_property
    def trailing(self) -> int:
        return _count_context(reversed(self.steps))

    @property
    def context(self) -> int:
        return max(self.leading, self.trailing)

    def find(self, lines: list[bytes], offset: int, done: int, fuzz: int) -> list[int]:
        """Return the places that fit, nearest first, in a file that is final above `done`.

        A hunk with less context on one side than on the other was cut from that end of its file.
        """
        guess, size = self.start + offset, len(self.expected)
        if not size:
            return [guess]
        head, tail = (fuzz + side - self.context for side in (self.leading, self.trailing))
        last = len(lines) - size + tail
        if head < 0 and self.start <= 0:
            candidates = range(min(1, last + 1) if done <= self.leading else 0)
        elif tail < 0:
            candidates = range(max(done, len(lines) - size), len(lines) - size + 1)
        else:
            candidates = range(max(0, min(done, guess)), last + 1)
        head, tail = max(head, 0), max(tail, 0)
        wanted = self.expected[head : max(0, size - tail)]
        fitting = (at for at in candidates if lines[at + head : at + head + len(wanted)] == wanted)
        return sorted(fitting, key=lambda at: (abs(at - guess), at < guess))


def _count_context(steps: Iterator[tuple[bytes, bytes]]) -> int:
    return len(list(itertools.takewhile(lambda step: step[0] == b" ", steps)))
