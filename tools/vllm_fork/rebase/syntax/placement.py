"""Where, among upstream's items, the items that a patch inserted belong."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_fork.rebase.syntax import identity, independence
from vllm_fork.rebase.syntax.matching import Matching
from vllm_fork.rebase.syntax.outline import Item, Kind
from vllm_fork.rebase.syntax.source import Doubt

_ORDERED = (Kind.LIST, Kind.TUPLE, Kind.DECORATORS)


@dataclass(frozen=True)
class Run:
    """Items that the patch inserted together, and the base items on either side of them."""

    items: list[Item]
    after: int
    before: int

    @property
    def replaces(self) -> range:
        return range(self.after + 1, self.before)


@dataclass(frozen=True)
class Spot:
    """The stretch of upstream's items that corresponds to where a run was inserted."""

    start: int
    stop: int
    newcomers: list[int]
    """What upstream has put there."""


def runs(ours: Matching) -> Iterator[Run]:
    last = (-1, -1)
    for pair in [*sorted(ours.pairs.items()), (len(ours.base), len(ours.side))]:
        if items := ours.side[last[1] + 1 : pair[1]]:
            yield Run(items, last[0], pair[0])
        last = pair


def spot(run: Run, upstream: Matching) -> Spot:
    """After everything that came before the run, and before everything that followed it."""

    def bounds(anchors: dict[int, int]) -> tuple[int, int]:
        earlier = (j + 1 for i, j in anchors.items() if i <= run.after)
        later = (j for i, j in anchors.items() if i >= run.before)
        return max(earlier, default=0), min(later, default=len(upstream.side))

    start, stop = bounds(upstream.anchors)
    above, below = upstream.anchors.get(run.after), upstream.anchors.get(run.before)
    is_parted = above not in (None, start - 1) or below not in (None, stop)
    is_reordered = start > stop or (is_parted and run.items[0].kind.is_block)
    if is_reordered and _needs_its_place(run, upstream):
        raise Doubt(f"upstream reordered what surrounds {identity.title(run.items[0])}")
    if start > stop:
        start, stop = bounds({i: j for i, j in upstream.anchors.items() if i not in upstream.moved})
    if (beside := _beside_its_kin(run, upstream, start)) is not None:
        start = beside
        stop = min((j for j in upstream.anchors.values() if j >= start), default=len(upstream.side))
    replaced = {upstream.anchors.get(i) for i in run.replaces}
    return Spot(start, stop, [j for j in range(start, stop) if j not in replaced])


def position(run: Run, upstream: Matching) -> tuple[int, list[Item]]:
    """The upstream item that the run goes before, and upstream's additions at that spot."""
    first, items, where = run.items[0], upstream.side, spot(run, upstream)
    newcomers = [items[j] for j in where.newcomers]
    lost_before = run.after >= 0 and run.after not in upstream.anchors
    lost_after = run.before < len(upstream.base) and run.before not in upstream.anchors
    if _needs_its_place(run, upstream) and (
        (lost_before or lost_after) if first.kind.is_block else (lost_after and newcomers)
    ):
        gone = upstream.base[run.after if lost_before else run.before]
        raise Doubt(
            f"upstream removed or rewrote {identity.title(gone)}, "
            f"beside which the patch adds {identity.title(first)}"
        )
    existing = {name for item in upstream.base for name in identity.claims(item)}
    if pair := independence.entangled(newcomers, run.items, existing):
        raise Doubt(
            f"upstream added {identity.title(pair[0])} where the patch adds "
            f"{identity.title(pair[1])}, and their order could matter"
        )

    if identity.is_docstring(first):
        return _under_its_owner(run, upstream, bool(newcomers)), newcomers
    if run.replaces:
        place = upstream.pairs[run.replaces[0]]
        if not where.start <= place < where.stop:
            raise Doubt(f"upstream moved {identity.title(items[place])}, which the patch replaces")
        return place, newcomers
    ahead = [j for j in where.newcomers if independence.rank(items[j]) <= independence.rank(first)]
    place = ahead[-1] + 1 if ahead else where.start
    if place < len(items) and identity.is_docstring(items[place]):
        place += 1
    return place, newcomers


def _beside_its_kin(run: Run, upstream: Matching, start: int) -> int | None:
    """A field stays with the field above it when upstream moves methods in between."""
    if run.replaces or run.after not in upstream.pairs or _needs_its_place(run, upstream):
        return None
    own, kin, last = map(
        independence.rank, (run.items[0], upstream.base[run.after], upstream.side[start - 1])
    )
    return upstream.pairs[run.after] + 1 if own == kin < last else None


def _under_its_owner(run: Run, upstream: Matching, crowded: bool) -> int:
    if run.after >= 0 and run.after not in upstream.pairs:
        owner = identity.title(upstream.base[run.after])
        raise Doubt(f"upstream removed {owner}, which the patch documents")
    place = upstream.pairs.get(run.after, -1) + 1
    if not run.replaces and any(map(identity.is_docstring, upstream.side[place : place + 1])):
        raise Doubt("both sides added a docstring at one spot")
    if crowded and len(run.items) > 1:
        raise Doubt("upstream added code between a docstring and what the patch adds after it")
    return place


def _needs_its_place(run: Run, upstream: Matching) -> bool:
    kind = run.items[0].kind
    if kind.is_block:
        return not all(map(independence.is_declaration, run.items))
    if kind in (Kind.ARGUMENTS, Kind.PARAMETERS):
        return False  # Only one side can have changed the positional ones.
    return kind in _ORDERED or (
        kind is Kind.DICT and any(len(item.nodes) != 2 for item in (*run.items, *upstream.side))
    )
