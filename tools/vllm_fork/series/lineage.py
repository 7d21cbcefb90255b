"""Follow changed lines from patch to patch, so that a split patch keeps its features."""

from collections import Counter
from collections.abc import Mapping

from vllm_fork.patchset.patch import Patch

_Line = tuple[str, bytes]


def donors(before: Mapping[str, Patch], after: Mapping[str, Patch]) -> dict[str, list[str]]:
    """Return for each patch those that lost lines which it gained, the one that lost most first."""
    old = {name: _lines(patch) for name, patch in before.items()}
    new = {name: _lines(patch) for name, patch in after.items()}
    lost = {name: lines - new.get(name, Counter()) for name, lines in old.items()}
    result = {}
    for name, lines in new.items():
        gained = lines - old.get(name, Counter())
        shares = Counter({donor: (gained & lost[donor]).total() for donor in lost})
        result[name] = [donor for donor, share in shares.most_common() if share]
    return result


def _lines(patch: Patch) -> Counter[_Line]:
    """Blank lines and brackets are in every patch, and so tell nothing."""
    lines: Counter[_Line] = Counter()
    for file in patch.files:
        if not file.hunks:
            lines[file.paths[-1], b""] += 1
        for hunk in file.hunks:
            for line in hunk.lines:
                if line.startswith((b"+", b"-")) and line[1:].strip(b" \t()[]{},"):
                    lines[file.paths[-1], line] += 1
    return lines
