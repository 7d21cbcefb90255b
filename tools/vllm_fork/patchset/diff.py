"""The one parser of unified diffs: stored patches, other people's diffs, and git's own output.

It is strict, because `git apply` skips lines that it does not understand, so a hunk with a wrong
count could lose its last lines without a word.
"""

import codecs
import enum
import re
from dataclasses import dataclass, field
from functools import cached_property

from vllm_fork.filetree import is_inside_tree
from vllm_fork.text import decode

NO_FILE = "/dev/null"

HUNK = re.compile(rb"@@ -(\d{1,18})(?:,(\d{1,18}))? \+(\d{1,18})(?:,(\d{1,18}))? @@")
EXTENDED_HEADER = re.compile(
    rb"(old|new|deleted file|new file) mode |(dis)?similarity index |index "
    rb"|(rename|copy) (from|to) "
)
BINARY_LINE = re.compile(rb"(literal|delta) \d+|[A-Za-z][!-~]+|")
_CHATTER = re.compile(
    rb"Only in .*: |Index: |={20}|Common subdirectories: |Binary files .*\.pyc differ"
)
_BINARY_FILES = re.compile(rb"Binary files (.+) and (.+) differ")
_SIGNATURE = (b"-- ", b"--")


class MalformedDiff(Exception):
    def __init__(self, index: int, problem: str) -> None:
        self.line = index + 1
        self.problem = problem


class Dialect(enum.Enum):
    """Who wrote a diff, which decides how much the parser lets pass."""

    PATCH = enum.auto()
    """A stored patch, which must be complete and stay inside the source tree."""
    FOREIGN = enum.auto()
    """The output of any diff program. The caller locates its paths, and checks `lacks_content`."""
    GIT_OUTPUT = enum.auto()
    """What git has just printed. It may leave out the content of a binary file."""


@dataclass(frozen=True)
class Hunk:
    header: str
    old_start: int
    new_start: int
    lines: list[bytes]
    """Each with its sign, and without its newline."""

    @cached_property
    def removed(self) -> list[bytes]:
        return [line[1:] for line in self.lines if line.startswith(b"-")]

    @cached_property
    def added(self) -> list[bytes]:
        return [line[1:] for line in self.lines if line.startswith(b"+")]

    @cached_property
    def old_lines(self) -> list[bytes]:
        """The lines that it expects in the old file: its context and what it removes."""
        return [line[1:] for line in self.lines if not line.startswith((b"+", b"\\"))]

    @property
    def old_range(self) -> tuple[int, int]:
        """The start and stop of `old_lines` in the old file, counted from 0."""
        if not self.old_lines:
            return self.old_start, self.old_start  # The header names the line above an insertion.
        return self.old_start - 1, self.old_start - 1 + len(self.old_lines)


@dataclass
class FileDiff:
    paths: list[str] = field(default_factory=list)
    """The file's name; for a rename or a copy, the old name and then the new."""
    hunks: list[Hunk] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """Both sides as they are written, with any prefix and timestamp."""
    is_git: bool = False
    headers: list[bytes] = field(default_factory=list)
    """Git's lines about modes, renames and blobs."""
    body: list[bytes] = field(default_factory=list)
    lacks_content: bool = False
    """Whether the diff says no more than that a binary file differs."""

    @property
    def added(self) -> int:
        return sum(len(hunk.added) for hunk in self.hunks)

    @property
    def removed(self) -> int:
        return sum(len(hunk.removed) for hunk in self.hunks)

    @property
    def is_added(self) -> bool:
        """Whether its headers say that the file is new."""
        has_mode = any(line.startswith(b"new file") for line in self.headers)
        return has_mode or [name.partition("\t")[0] for name in self.names[:1]] == [NO_FILE]

    @property
    def is_renamed(self) -> bool:
        """Whether it is renamed or copied."""
        return any(line.startswith((b"rename ", b"copy ")) for line in self.headers)

    @property
    def blobs(self) -> tuple[str, str] | None:
        """The ids of the old and the new blob, if an `index` line gives them."""
        for header in self.headers:
            if match := re.match(rb"index (\w+)\.\.(\w+)", header):
                return decode(match[1]), decode(match[2])
        return None


def parse(diff: bytes, dialect: Dialect) -> list[FileDiff]:
    """Return the files of a diff, or raise `MalformedDiff` if any line is left unexplained."""
    if second := re.search(rb"(?m)^From [0-9a-f]{40} ", diff):
        problem = "a second patch starts here; each needs a file of its own"
        raise MalformedDiff(diff.count(b"\n", 0, second.start()), problem)
    reader = _Reader(diff.removesuffix(b"\n").split(b"\n"), dialect)
    files = []
    while reader.skip_blank_lines() and not reader.at_signature():
        files.append(reader.file())
    return files


class _Reader:
    def __init__(self, lines: list[bytes], dialect: Dialect) -> None:
        self.lines = lines
        self.foreign = dialect is Dialect.FOREIGN
        self.from_git = dialect is Dialect.GIT_OUTPUT
        self.index = 0

    def peek(self) -> bytes:
        return self.lines[self.index] if self.index < len(self.lines) else b"\0"

    def take(self) -> bytes:
        self.index += 1
        return self.lines[self.index - 1]

    def skip_blank_lines(self) -> bool:
        while not self.peek().strip() or (self.foreign and _CHATTER.match(self.peek())):
            self.index += 1
        return self.index < len(self.lines)

    def at_signature(self) -> bool:
        """Whether all that is left is the `-- ` line and version that git format-patch adds."""
        if self.peek() not in _SIGNATURE and not self.peek().startswith(b"base-commit: "):
            return False
        rest = self.lines[self.index + 1 :]
        return not any(
            line.startswith((b"diff ", b"@@ ", b"+", b"-"))
            for line in rest
            if line not in _SIGNATURE
        )

    def file(self) -> FileDiff:
        file, first = FileDiff(), self.index
        opening = self.take() if self.peek().startswith(b"diff ") else b""
        file.is_git = opening.startswith(b"diff --git ")
        while EXTENDED_HEADER.match(self.peek()):
            file.headers.append(self.take())
            kind, *rest = file.headers[-1].split(b" ", 2)
            if kind in (b"rename", b"copy"):
                file.paths.append(_unquote(rest[1]))
        for marker in (b"--- ", b"+++ "):
            if self.peek().startswith(marker):
                quoted, tab, time = self.take()[4:].partition(b"\t")
                file.names.append(_unquote(quoted) + decode(tab + time).rstrip("\t"))
        if self.foreign and not file.is_git and (binary := _BINARY_FILES.fullmatch(self.peek())):
            file.names = list(map(_unquote, binary.groups()))
        if not file.is_git and len(file.names) != 2:
            if self.peek().startswith(b"Binary files "):
                raise MalformedDiff(
                    self.index, "a binary file's content is missing (it needs git diff --binary)"
                )
            raise MalformedDiff(first, f"{decode(self.lines[first][:60])!r} belongs to no hunk")
        if not file.names and not file.paths:  # Both halves of the opening line name one file.
            both = opening.removeprefix(b"diff --git ")
            middle = len(both) // 2
            if self.foreign and both.count(b" ") == 1:  # Or its copies, in folders of any name.
                middle = both.index(b" ")
            file.names = [_unquote(both[:middle]), _unquote(both[middle + 1 :])]

        for written, prefix in zip(file.names, ("a/", "b/"), strict=False):
            name = written.partition("\t")[0] if not file.is_git else written
            if name != NO_FILE:
                if not (self.foreign or name.startswith(prefix)):
                    raise MalformedDiff(first, f"the path {name} does not start with {prefix}")
                file.paths.append(name.removeprefix(prefix))
        file.paths = list(dict.fromkeys(file.paths))
        for path in file.paths or [""]:
            is_located_later = self.foreign and path and not file.is_git
            if not (is_inside_tree(path) or is_located_later or self.from_git):
                raise MalformedDiff(first, f"the path {path} reaches outside the source tree")
        start = self.index
        self._body(file)
        file.body = self.lines[start : self.index]
        return file

    def _body(self, file: FileDiff) -> None:
        if self.peek().startswith(b"Binary files "):
            if self.from_git or self.foreign:
                file.lacks_content = True
                self.index += 1
                return
            problem = f"the content of {file.paths[-1]} is missing (it needs git diff --binary)"
            raise MalformedDiff(self.index, problem)
        if self.peek() == b"GIT binary patch":
            self.index += 1
            while BINARY_LINE.fullmatch(self.peek()):
                self.index += 1
        while header := HUNK.match(self.peek()):
            file.hunks.append(Hunk(decode(header[0]), int(header[1]), int(header[3]), []))
            self._hunk(file, old=int(header[2] or 1), new=int(header[4] or 1))

    def _hunk(self, file: FileDiff, old: int, new: int) -> None:
        first = self.index
        self.index += 1
        while old > 0 or new > 0 or self.peek().startswith(b"\\"):
            sign = self.peek()[:1] or b" "  # Editors strip the space from an empty context line.
            if sign not in b" +-\\":
                break
            old -= sign in b" -"
            new -= sign in b" +"
            file.hunks[-1].lines.append(self.take())
        following = self.peek()
        runs_on = following.strip() and following[:1] in b" +-" and following[:4] != b"--- "
        if old or new or (runs_on and not self.at_signature()):
            hunk = f"hunk {len(file.hunks)} of {file.paths[-1]} ({file.hunks[-1].header})"
            raise MalformedDiff(first, f"{hunk} does not have the number of lines that it states")


def _unquote(name: bytes) -> str:
    if len(name) > 1 and name.startswith(b'"') and name.endswith(b'"'):
        name = codecs.escape_decode(name[1:-1], "replace")[0]
    return decode(name)
