"""Conditions under which a merge by syntax is not to be trusted. Each raises `AmbiguousMerge`."""

from collections import Counter
from collections.abc import Iterator

from vllm_fork.merge.syntax import identity, placement, prose
from vllm_fork.merge.syntax.matching import Matching
from vllm_fork.merge.syntax.outline import Kind
from vllm_fork.merge.syntax.placement import Insertion
from vllm_fork.merge.syntax.source import AmbiguousMerge, tokens
from vllm_fork.pysource.parsing import parse
from vllm_fork.text import decode


def check_additions(theirs: Matching, mine: Matching) -> None:
    """Raise if both sides add the same name, or both shift positional items."""
    added = [
        [m.side[j] for j in m.added if not identity.is_docstring(m.side[j])] for m in (theirs, mine)
    ]
    taken = [{name for item in items for name in identity.claims(item)} for items in added]
    if shared := sorted(taken[0] & taken[1]):
        raise AmbiguousMerge(f"both sides added `{shared[0].removeprefix('.')[:50]}`")
    old, *new = (
        [item for item in items if identity.is_positional(item, items)]
        for items in (theirs.base, theirs.side, mine.side)
    )
    shifted = [
        len(items) != len(old) or any(side.anchors.get(i) != i for i in range(len(old)))
        for side, items in zip((theirs, mine), new, strict=True)
    ]
    edited = [[item.frame for item in items] != [item.frame for item in old] for items in new]
    on_one_line = len({item.source.line_start(item.start) for item in old}) == 1
    if all(shifted) or (all(edited) and on_one_line and not any(shifted)):
        raise AmbiguousMerge("both sides added or changed positional arguments or elements")
    if all(added) and added[0][0].kind is Kind.ARGUMENTS and any(len(n) > len(old) for n in new):
        raise AmbiguousMerge("both sides added arguments, and one of them is positional")


def check_absorbed(insertion: Insertion, theirs: Matching) -> None:
    """Raise unless upstream already has the inserted items at that spot."""
    spot = placement.spot(insertion, theirs)
    candidates = iter(theirs.side[max(0, spot.start - 1) : spot.stop + 1])
    if not all(any(item.means(other) for other in candidates) for item in insertion.items):
        raise AmbiguousMerge("upstream lacks what the patch adds")


def check_token_counts(result: bytes, *versions: bytes, with_prose: bool) -> None:
    """Raise unless the result parses, and has each token as often as the two sides say.

    The versions are the base, upstream's and the patch's.
    """
    if parse(result) is None:
        raise AmbiguousMerge("both sides' changes together are not valid Python")
    had, theirs, mine, merged = (Counter(_words(t, with_prose)) for t in (*versions, result))
    for token in had | theirs | mine | merged:
        a, b = theirs[token] - had[token], mine[token] - had[token]
        shared = min(a, b, key=abs) if a * b > 0 else 0  # Both may have made the same change.
        low, high = sorted((a + b, a + b - shared))
        if not low <= merged[token] - had[token] <= high:
            raise AmbiguousMerge(f"both sides changed the text around `{decode(token)[:50]}`")


def _words(text: bytes, with_prose: bool) -> Iterator[bytes]:
    """A long string counts line by line, since both sides may have edited one docstring."""
    counted = (token for token in tokens(text) if with_prose or not prose.is_prose(token))
    return (line.strip() for token in counted for line in token.split(b"\n"))
