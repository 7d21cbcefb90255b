"""Find the base's items again in another version of a container."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property

from vllm_fork.merge.syntax import identity
from vllm_fork.merge.syntax.outline import Item

ALIKE = 0.5
_MARGIN = 0.2

_Gap = tuple[list[int], list[int]]


class Matching:
    """Pairs each item of the base with the same item in one side's version."""

    def __init__(self, base: list[Item], side: list[Item]) -> None:
        self.base, self.side = base, side
        self.pairs: dict[int, int] = {}
        """The position in `side` of each base item that is still there."""
        self._keys = identity.keys(base), identity.keys(side)
        self._pair_equals((list(range(len(base))), list(range(len(side)))), unique=True)
        for step in (self._pair_equals, self._pair_equals, self._pair_alike):
            for gap in list(self._gaps()):
                step(gap)

    @cached_property
    def added(self) -> list[int]:
        return sorted(set(range(len(self.side))) - set(self.pairs.values()))

    @cached_property
    def moved(self) -> set[int]:
        return self.pairs.keys() - self._in_order().keys()

    @cached_property
    def anchors(self) -> dict[int, int]:
        """The pairs, and items that stand just where another stood. These only mark a place."""
        anchors = dict(self.pairs)
        for gone, new in self._gaps():
            if len(gone) == len(new):
                both = list(zip(gone, new, strict=True))
                if all(_stands_in(self.base[i], self.side[j]) for i, j in both):
                    anchors.update(both)
        return anchors

    def _pair_equals(self, gap: _Gap, unique: bool = False) -> None:
        """By name, then by content. Repeated items pair off if their number is unchanged."""
        contents = [item.tokens for item in self.base], [item.tokens for item in self.side]
        for old_labels, new_labels in (self._keys, contents):
            taken = set(self.pairs.values())
            new = _grouped(new_labels, (j for j in gap[1] if j not in taken))
            for label, old in _grouped(
                old_labels, (i for i in gap[0] if i not in self.pairs)
            ).items():
                may_repeat = old_labels is contents[0] and not unique
                if len(old) == len(new[label]) and (len(old) == 1 or may_repeat):
                    self.pairs.update(zip(old, new[label], strict=True))

    def _pair_alike(self, gap: _Gap) -> None:
        """An item with another name is another item, however alike."""
        scores = {
            (i, j): similarity(self.base[i].tokens, self.side[j].tokens)
            for i in gap[0]
            for j in gap[1]
            if self._keys[0][i] == self._keys[1][j]
            and type(self.base[i].node) is type(self.side[j].node)
        }
        for (i, j), score in scores.items():
            rivals = (s for (a, b), s in scores.items() if (a == i) != (b == j))
            if score >= ALIKE and all(score - rival >= _MARGIN for rival in rivals):
                self.pairs[i] = j

    def _in_order(self) -> dict[int, int]:
        old = sorted(self.pairs)
        new = sorted(old, key=self.pairs.__getitem__)
        blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
        return {i: self.pairs[i] for start, _, size in blocks for i in old[start : start + size]}

    def _gaps(self) -> Iterator[_Gap]:
        """The unpaired items of both versions, between each two pairs that kept their order."""
        taken, last = set(self.pairs.values()), (-1, -1)
        for pair in [*self._in_order().items(), (len(self.base), len(self.side))]:
            gone = [i for i in range(last[0] + 1, pair[0]) if i not in self.pairs]
            new = [j for j in range(last[1] + 1, pair[1]) if j not in taken]
            if gone and new:
                yield gone, new
            last = pair


def similarity(one: Iterable[bytes], other: Iterable[bytes]) -> float:
    """Return the share of their words and strings that two lists of tokens have in common."""
    a, b = (Counter(t for t in tokens if len(t) > 1 or t.isalnum()) for tokens in (one, other))
    return 2 * (a & b).total() / (a.total() + b.total() or 1)


def _stands_in(old: Item, new: Item) -> bool:
    if not old.kind.is_block:
        return True
    a, b = (b" ".join(item.tokens)[:500] for item in (old, new))
    ratio = difflib.SequenceMatcher(None, a, b, autojunk=False).ratio()
    return type(old.node) is type(new.node) and ratio > 0.6


def _grouped(labels: Sequence[Hashable], positions: Iterable[int]) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for position in positions:
        if labels[position] is not None:
            groups[labels[position]].append(position)
    return groups
