"""Where, among upstream's items, the items that a patch inserted belong."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_fork.merge.syntax import identity, independence
from vllm_fork.merge.syntax.matching import Matching
from vllm_fork.merge.syntax.outline import Item, Kind
from vllm_fork.merge.syntax.source import AmbiguousMerge

_ORDERED = (Kind.LIST, Kind.TUPLE, Kind.DECORATORS)


@dataclass(frozen=True)
class Insertion:
    """Items that the patch inserted together, and the base items on either side of them."""

    items: list[Item]
    after: int
    before: int
    is_last: bool

    @property
    def replaces(self) -> range:
        return range(self.after + 1, self.before)


@dataclass(frozen=True)
class Spot:
    """The stretch of upstream's items that corresponds to the place of an insertion."""

    start: int
    stop: int
    newcomers: list[int]
    """What upstream has put there."""


def insertions(ours: Matching) -> Iterator[Insertion]:
    """Yield each run of items that the patch added."""
    last = (-1, -1)
    for pair in [*sorted(ours.pairs.items()), (len(ours.base), len(ours.side))]:
        if items := ours.side[last[1] + 1 : pair[1]]:
            yield Insertion(items, last[0], pair[0], pair[0] == len(ours.base))
        last = pair


def spot(insertion: Insertion, upstream: Matching) -> Spot:
    """Return the stretch after all that preceded the insertion, and before all that followed it."""

    def bounds(anchors: dict[int, int]) -> tuple[int, int]:
        earlier = (j + 1 for i, j in anchors.items() if i <= insertion.after)
        later = (j for i, j in anchors.items() if i >= insertion.before)
        return max(earlier, default=0), min(later, default=len(upstream.side))

    start, stop = bounds(upstream.anchors)
    above, below = upstream.anchors.get(insertion.after), upstream.anchors.get(insertion.before)
    is_parted = above not in (None, start - 1) or below not in (None, stop)
    is_reordered = start > stop or (is_parted and insertion.items[0].kind.is_block)
    if is_reordered and _needs_its_place(insertion, upstream):
        raise AmbiguousMerge(
            f"upstream reordered what surrounds {identity.title(insertion.items[0])}"
        )
    if start > stop:
        start, stop = bounds({i: j for i, j in upstream.anchors.items() if i not in upstream.moved})
    if (beside := _beside_same_kind(insertion, upstream, start)) is not None:
        start = beside
        stop = min((j for j in upstream.anchors.values() if j >= start), default=len(upstream.side))
    replaced = {upstream.anchors.get(i) for i in insertion.replaces}
    return Spot(start, stop, [j for j in range(start, stop) if j not in replaced])


def position(insertion: Insertion, upstream: Matching) -> tuple[int, list[Item]]:
    """Return the upstream item that the insertion goes before, and upstream's additions there."""
    first, items, where = insertion.items[0], upstream.side, spot(insertion, upstream)
    newcomers = [items[j] for j in where.newcomers]
    lost_before = insertion.after >= 0 and insertion.after not in upstream.anchors
    lost_after = not insertion.is_last and insertion.before not in upstream.anchors
    if _needs_its_place(insertion, upstream) and (
        (lost_before or lost_after) if first.kind.is_block else (lost_after and newcomers)
    ):
        gone = upstream.base[insertion.after if lost_before else insertion.before]
        raise AmbiguousMerge(
            f"upstream removed or rewrote {identity.title(gone)}, "
            f"beside which the patch adds {identity.title(first)}"
        )
    existing = {name for item in upstream.base for name in identity.claims(item)}
    pair = independence.order_dependent_pair(newcomers, insertion.items, existing)
    if newcomers and first.kind is Kind.LIST and not insertion.is_last:
        pair = newcomers[0], first  # Both claim one rank. Only "after all the rest" can be shared.
    if pair:
        raise AmbiguousMerge(
            f"upstream added {identity.title(pair[0])} where the patch adds "
            f"{identity.title(pair[1])}, and their order could matter"
        )

    if identity.is_docstring(first):
        return _under_its_owner(insertion, upstream, bool(newcomers)), newcomers
    if insertion.replaces:
        place = upstream.pairs[insertion.replaces[0]]
        if not where.start <= place < where.stop:
            raise AmbiguousMerge(
                f"upstream moved {identity.title(items[place])}, which the patch replaces"
            )
        return place, newcomers
    ahead = [j for j in where.newcomers if follows(insertion, items[j])]
    place = ahead[-1] + 1 if ahead else where.start
    if place < len(items) and identity.is_docstring(items[place]):
        place += 1
    return place, newcomers


def follows(insertion: Insertion, newcomer: Item) -> bool:
    """Return whether an insertion goes after an item that upstream added at the same spot."""
    first = insertion.items[0]
    if first.kind is Kind.DICT and not insertion.is_last:
        return False  # In case the dict is a ranking, ours keeps its rank.
    return independence.rank(newcomer) <= independence.rank(first)


def _beside_same_kind(insertion: Insertion, upstream: Matching, start: int) -> int | None:
    """A field stays with the field above it when upstream moves methods in between."""
    if (
        insertion.replaces
        or insertion.after not in upstream.pairs
        or _needs_its_place(insertion, upstream)
    ):
        return None
    inserted, kin, last = map(
        independence.rank,
        (insertion.items[0], upstream.base[insertion.after], upstream.side[start - 1]),
    )
    return upstream.pairs[insertion.after] + 1 if inserted == kin < last else None


def _under_its_owner(insertion: Insertion, upstream: Matching, crowded: bool) -> int:
    if insertion.after >= 0 and insertion.after not in upstream.pairs:
        owner = identity.title(upstream.base[insertion.after])
        raise AmbiguousMerge(f"upstream removed {owner}, which the patch documents")
    place = upstream.pairs.get(insertion.after, -1) + 1
    if not insertion.replaces and any(map(identity.is_docstring, upstream.side[place : place + 1])):
        raise AmbiguousMerge("both sides added a docstring at one spot")
    if crowded and len(insertion.items) > 1:
        raise AmbiguousMerge(
            "upstream added code between a docstring and what the patch adds after it"
        )
    return place


def _needs_its_place(insertion: Insertion, upstream: Matching) -> bool:
    kind = insertion.items[0].kind
    if kind.is_block:
        return not all(map(independence.is_declaration, insertion.items))
    if kind in (Kind.ARGUMENTS, Kind.PARAMETERS):
        return False  # Only one side can have changed the positional ones.
    return kind in _ORDERED or (
        kind is Kind.DICT
        and any(len(item.nodes) != 2 for item in (*insertion.items, *upstream.side))
    )
