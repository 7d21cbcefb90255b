"""`--fuzzy`: have GNU `patch` apply a file's hunks, and describe each guess that it made."""

import os
import re
import tempfile
from pathlib import Path

from vllm_fork import console, process
from vllm_fork.errors import ForkError
from vllm_fork.intake import hunks
from vllm_fork.intake.applied import Fuzz
from vllm_fork.intake.hunks import Lines, Rejected
from vllm_fork.patchset.diff import Hunk
from vllm_fork.pysource import nodes, walking
from vllm_fork.text import decode

_PATCH = ("patch", "--binary", "--verbose", "--forward", "--batch", "--unified", "--reject-file=-")
_SUCCEEDED = re.compile(
    rb"(?m)^Hunk #(\d+) succeeded at (-?\d+)(?: with fuzz (\d+))?(?: \(offset (-?\d+))?"
)


def require_gnu_patch() -> None:
    """Raise unless `patch` is GNU's. Others place hunks differently, and report otherwise."""
    try:
        banner = process.run(["patch", "--version"])
    except ForkError:
        banner = b""
    if not banner.startswith(b"GNU patch"):
        raise ForkError("`add --fuzzy` needs GNU patch.", "Install the package `patch`.")


def apply(
    path: str, content: bytes, file_hunks: list[Hunk], is_their_base: bool
) -> tuple[bytes, list[Fuzz]]:
    """Return what `patch` makes of a file, and its guesses, or raise `Rejected`."""
    result, output = _run_patch(content, file_hunks)
    landings = {int(match[1]): match for match in _SUCCEEDED.finditer(output)}
    if b"Reversed (or previously applied)" in output:
        raise Rejected({1: "is applied already, or reversed"})
    if failed := [n for n in range(1, len(file_hunks) + 1) if n not in landings]:
        raise Rejected(dict.fromkeys(failed, "does not match the file, even with fuzz"))

    file, guesses = Lines(content), []
    for number, hunk in enumerate(file_hunks, 1):
        start, fuzz, offset = (int(figure or 0) for figure in landings[number].groups()[1:])
        line = max(1, start + hunks.context(hunk)[0])
        rivals = 0
        if fuzz or offset:
            rivals = max(0, len(file.find(_matched_lines(hunk, fuzz))) - 1)
        is_unchecked = bool(content) and not (hunk.old_lines or is_their_base)
        detail = f"hunk {number} landed at line {line}"
        if fuzz:
            detail += f" with fuzz {fuzz}"
        if offset:
            detail += f", {console.count(abs(offset), 'line')} from where it says"
        if rivals:
            detail += f", and fits in {console.count(rivals, 'other place')} too"
        if is_unchecked:
            detail += ", with no context to check that by"
        if fuzz or rivals or is_unchecked:
            guesses.append(Fuzz(path, _function_at(path, result, line), detail))
    return result, guesses


def _run_patch(content: bytes, file_hunks: list[Hunk]) -> tuple[bytes, bytes]:
    """Return the patched file and what `patch` printed. It sees no path of the incoming diff."""
    lines = [b"--- old", b"+++ old"]
    for hunk in file_hunks:
        lines += [hunk.header.encode(), *(line or b" " for line in hunk.lines)]
    env = {"PATH": os.pathsep.join(os.get_exec_path()), "LC_ALL": "C"}
    with tempfile.TemporaryDirectory(prefix="vllm-fork-") as name:
        folder = Path(name)
        (folder / "old").write_bytes(content)
        (folder / "new").touch()
        (folder / "diff").write_bytes(b"\n".join(lines) + b"\n")
        command = [*_PATCH, "--input=diff", "--output=new", "old"]
        output, is_applied = process.query(command, env=env, cwd=folder)
        if not (is_applied or re.search(rb"(?m)^Hunk #\d+ (FAILED|ignored)", output)):
            raise process.CommandFailed(command, 2, output)
        return (folder / "new").read_bytes(), output


def _matched_lines(hunk: Hunk, fuzz: int) -> list[bytes]:
    """Return the old lines that `patch` compared. Fuzz shortens the longer context first."""
    leading, trailing = hunks.context(hunk)
    kept = max(leading, trailing) - fuzz
    expected = hunks.old_side(hunk)
    return expected[max(0, leading - kept) : len(expected) - max(0, trailing - kept)]


def _function_at(path: str, text: bytes, line: int) -> str:
    """Outside Python, it is the nearest line above that starts a definition, as for `diff -p`."""
    if path.endswith((".py", ".pyi")):
        names = (str(nodes.name_of(node)) for node in walking.definitions_at(text, line))
        return ".".join(names) or "module level"
    for above in reversed(text.split(b"\n")[:line]):
        if above[:1].isalpha():
            return decode(above).rstrip().strip(" {")[:80]
    return ""
