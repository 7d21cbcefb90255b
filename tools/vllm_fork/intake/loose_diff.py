"""Rewrite a diff that only `patch` would read as one that the strict parser reads.

`patch` skips text between files, takes indented diffs and context diffs, and puts back the blank
lines that an editor cut from the end.
"""

import itertools
import re
from collections import deque

from vllm_fork.patchset import diff
from vllm_fork.text import decode

_CONTEXT_HEADER = rb"\*\*\* .*\n[ \t]*--- .*\n[ \t]*\*{15}"
_START = re.compile(rb"(?m)^([ \t]*)(diff --git |--- .*\n[ \t]*\+\+\+ |%b)" % _CONTEXT_HEADER)
_CONTEXT_RANGE = re.compile(rb"(?:\*\*\*|---) (\d{1,18})(?:,\d+)? (?:\*{4}|-{4})")
_TIME = re.compile(rb" +(?=\d{4}-\d\d-\d\d \d|\w{3} \w{3} +\d+ \d\d:)")
_CHOPPED_LINES = 3


def has_context_diff(text: str) -> bool:
    return bool(re.search(_CONTEXT_HEADER.decode(), text))


def tidy(mail: bytes) -> tuple[bytes, list[str]]:
    """Return the mail with a plain unified diff, and the ignored lines that look like changes."""
    if not (start := _START.search(mail)):
        return mail, []
    text = mail[start.start() :].removesuffix(b"\n")
    lines = deque(line.removeprefix(start[1]) for line in text.split(b"\n"))
    kept: list[bytes] = []
    lost = []
    while lines:
        line = lines.popleft()
        following = lines[0] if lines else b""
        if line.startswith(b"diff --git "):
            kept += [line, *_take(lines, diff.EXTENDED_HEADER)]
        elif line == b"GIT binary patch":
            kept.append(line)
            while lines and diff.BINARY_LINE.fullmatch(lines[0]):
                kept.append(lines.popleft())
        elif line.startswith(b"Binary files "):
            kept.append(line)
        elif (line[:4], following[:4]) in ((b"--- ", b"+++ "), (b"*** ", b"--- ")):
            kept += [b"--- " + _name(line), b"+++ " + _name(lines.popleft())]
        elif header := diff.HUNK.match(line):
            kept += [line, *_unified_hunk(lines, int(header[2] or 1), int(header[4] or 1))]
        elif line.startswith(b"*" * 15) and _CONTEXT_RANGE.match(following):
            kept += _context_hunk(lines)
        elif line.startswith((b"+", b"-")) and line.strip(b"- "):
            lost.append(decode(line))
    return mail[: start.start()] + b"".join(line + b"\n" for line in kept), lost


def _take(lines: deque[bytes], pattern: re.Pattern[bytes]) -> list[bytes]:
    taken = []
    while lines and pattern.match(lines[0]):
        taken.append(lines.popleft())
    return taken


def _name(header: bytes) -> bytes:
    """Copying from a terminal turns the tab before the time into spaces."""
    return _TIME.sub(b"\t", header[4:], 1) if b"\t" not in header else header[4:]


def _unified_hunk(lines: deque[bytes], old: int, new: int) -> list[bytes]:
    """A hunk that `patch` would call malformed stays so, for the parser to name."""
    body = []
    while lines and (old > 0 or new > 0 or lines[0].startswith(b"\\")):
        line = lines.popleft()
        if line.startswith(b"#"):
            continue
        if line[:1] in (b"", b"\t"):
            line = b" " + line
        body.append(line)
        old -= line[:1] in b" -"
        new -= line[:1] in b" +"
    if old == new <= _CHOPPED_LINES:
        body += [b" "] * old
    return body


def _context_hunk(lines: deque[bytes]) -> list[bytes]:
    """Each side lists its lines, unless they are all context."""
    starts, sides = [], []
    for signs in rb"[-! ]", rb"[+! ]":
        header = _CONTEXT_RANGE.match(lines.popleft()) if lines else None
        if header is None:
            return [b"a context hunk without its second half"]
        starts.append(int(header[1]))
        sides.append(deque(_take(lines, re.compile(rb"%b( |$)|\\" % signs))))
    body = []
    while any(sides):
        for side, sign in zip(sides, (b"-", b"+"), strict=True):
            changed = _take(side, re.compile(rb"[-+!\\]"))
            body += [line if line[:1] == b"\\" else sign + line[2:] for line in changed]
        context = [side.popleft() for side in sides if side]
        body += [b" " + line[2:] for line in context[:1]]
        notes = [_take(side, re.compile(rb"\\")) for side in sides]
        body += itertools.islice(itertools.chain(*notes), 1)
    old, new = (sum(line[:1] in signs for line in body) for signs in (b" -", b" +"))
    return [b"@@ -%d,%d +%d,%d @@" % (starts[0], old, starts[1], new), *body]
