"""`--fuzzy`: turn a patch into the exact diff of what `patch` does, and name its guesses."""

from vllm_fork import console
from vllm_fork.errors import itemize
from vllm_fork.intake import fuzz
from vllm_fork.intake.fuzz import Placement
from vllm_fork.intake.tree import Tree
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.diff import FileDiff
from vllm_fork.patchset.patch import Patch
from vllm_fork.pysource import nodes, walking
from vllm_fork.rebase.finding import Finding
from vllm_fork.series.stack import DoesNotApply
from vllm_fork.text import decode


def make_exact(found: Patch, tree: Tree, pin: Pin) -> tuple[bytes, list[Finding]]:
    """Return a diff for `git apply`, and a finding for each hunk whose place is a guess.

    `found` has been located, so that its diff is its files' sections, with git's headers.
    """
    contents: dict[str, bytes] = {}
    exact, findings, problems = found.diff, [], []
    position = 0
    for file in found.files:
        if not file.hunks or file.is_added:
            continue
        path = file.paths[-1]
        old = contents.get(file.paths[0], tree.read(file.paths[0]) or b"")
        try:
            new, placements = fuzz.apply(old, file.hunks)
        except fuzz.Rejected as rejected:
            problems += _describe_rejection(file, rejected)
            continue
        contents[path] = new
        body, whole = b"".join(line + b"\n" for line in file.body), _whole_file_hunk(old, new)
        start = exact.index(body, position)
        exact, position = exact[:start] + whole + exact[start + len(body) :], start + len(whole)
        findings += [
            _describe_guess(number, placement, path, new)
            for number, placement in enumerate(placements, 1)
            if placement.fuzz or placement.rivals
        ]
    if problems:
        raise DoesNotApply(f"{found.name} does not apply to {pin}:{itemize(problems)}")
    return exact, findings


def _whole_file_hunk(old: bytes, new: bytes) -> bytes:
    before, after = fuzz.split_lines(old), fuzz.split_lines(new)
    lines = [*(b"-" + line for line in before), *(b"+" + line for line in after)]
    header = b"@@ -%d,%d +%d,%d @@\n" % (bool(before), len(before), bool(after), len(after))
    unended = b"\n\\ No newline at end of file\n"
    return header + b"".join(line if line.endswith(b"\n") else line + unended for line in lines)


def _describe_rejection(file: FileDiff, rejected: fuzz.Rejected) -> list[str]:
    if rejected.is_reversed:
        return [f"its change to {file.paths[0]} is applied already, or reversed"]
    return [
        f"hunk {number} of {file.paths[0]} ({file.hunks[number - 1].header}) does not match the "
        "file, even with fuzz"
        for number in rejected.numbers
    ]


def _describe_guess(number: int, placement: Placement, path: str, text: bytes) -> Finding:
    detail = f"hunk {number} landed at line {placement.line}"
    if placement.fuzz:
        detail += f" with fuzz {placement.fuzz}"
    if placement.offset:
        detail += f", {console.count(abs(placement.offset), 'line')} from where it says"
    if placement.rivals:
        detail += f", and fits in {console.count(placement.rivals, 'other place')} too"
    return Finding("fuzz", path, _function_at(path, text, placement.line), detail)


def _function_at(path: str, text: bytes, line: int) -> str:
    """Outside Python, it is the nearest line above that starts a definition, as for `diff -p`."""
    if path.endswith((".py", ".pyi")):
        names = (str(nodes.name_of(node)) for node in walking.definitions_at(text, line))
        return ".".join(names) or "module level"
    above = reversed(text.split(b"\n")[:line])
    return next((decode(each).strip(" {\r")[:80] for each in above if each[:1].isalpha()), "")
