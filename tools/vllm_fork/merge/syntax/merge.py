"""Replay a patch's changes on upstream's text, container by container."""

from dataclasses import dataclass, field

from vllm_fork.merge.note import Note
from vllm_fork.merge.syntax import (
    guards,
    identity,
    imports,
    layout,
    outline,
    placement,
    prose,
)
from vllm_fork.merge.syntax.layout import Piece
from vllm_fork.merge.syntax.matching import Matching
from vllm_fork.merge.syntax.outline import Container, Item, Kind
from vllm_fork.merge.syntax.placement import Insertion
from vllm_fork.merge.syntax.source import (
    TOO_DEEP,
    AmbiguousMerge,
    LineMerge,
    Source,
    comments,
    reindent,
    tokens,
)
from vllm_fork.text import IrregularText, convention, plain, saved_like


@dataclass
class Merged:
    text: bytes | None = None
    """It has markers if there are ambiguities, and is None if git's own are as good."""
    resolutions: list[Note] = field(default_factory=list)
    ambiguities: list[Note] = field(default_factory=list)


def merge(
    base: bytes, upstream: bytes, ours: bytes, by_line: LineMerge, *, absorb: bool = False
) -> Merged:
    """Merge three versions of a Python file by their syntax.

    With `absorb`, a change that upstream has made too counts as made.
    """
    merger = _Merger(by_line, absorb)
    try:
        texts = [plain(text) for text in (base, upstream, ours)]
        if len({convention(text) for text in (base, ours)}) > 1:
            raise AmbiguousMerge("the patch changes the file's line ends or its byte-order mark")
        texts[0] = imports.without_those_both_removed(*texts)
        texts[2], merger.merged.resolutions = imports.reconcile(*texts)
        roots = [outline.module_container(Source(text)) for text in texts]
        result = merger.container(roots[0], roots[1], roots[2], ())
        if not merger.merged.ambiguities:
            guards.check_token_counts(result, *texts, with_prose=not merger.has_merged_prose)
    except (AmbiguousMerge, IrregularText) as ambiguity:
        return Merged(ambiguities=[Note("doubt", "", "", str(ambiguity))])
    except RecursionError:
        return Merged(ambiguities=[Note("doubt", "", "", TOO_DEEP)])
    merger.merged.text = upstream if result == texts[1] else saved_like(upstream, result)
    return merger.merged


class _Merger:
    def __init__(self, by_line: LineMerge, absorb: bool) -> None:
        self.by_line = by_line
        self.absorb = absorb
        self.merged = Merged()
        self.has_merged_prose = False

    def container(
        self, base: Container, upstream: Container, ours: Container, where: tuple[str, ...]
    ) -> bytes:
        if (settled := _one_sided(base.text, upstream.text, ours.text)) is not None:
            return settled
        if not base.kind == upstream.kind == ours.kind:
            raise AmbiguousMerge(f"one side turned the {base.kind.value} into something else")
        theirs, mine = Matching(base.items, upstream.items), Matching(base.items, ours.items)
        if mine.moved:
            raise AmbiguousMerge("the patch reorders what upstream has changed")
        if not self.absorb:
            guards.check_additions(theirs, mine)

        leads, insertions = _leads_and_insertions(base, ours, mine)
        pieces = self._merge_existing(theirs, mine, leads, where)
        footer = self._trivia(base.parts.footer, upstream.parts.footer, leads[-1], where)
        header = self._line_end(base.parts.header, upstream.parts.header, ours.parts.header, where)

        # One slot for each of upstream's items, and a last one that holds the footer.
        ending = Piece(Item(base.source, base.kind, (), 0, 0), footer, b"", b"")
        slots = [[piece] if piece else [] for piece in (*pieces, ending)]
        for insertion, taken_over in reversed(insertions):
            if self.absorb:
                guards.check_absorbed(insertion, theirs)
                continue
            place, newcomers = placement.position(insertion, theirs)
            self._report_insertion(insertion, theirs, newcomers, where)
            _insert(insertion, slots, place, taken_over, leads[insertion.before])
        *kept, _ = (piece for slot in slots for piece in slot)
        return layout.render(kept, header, ending.lead, upstream, ours)

    def _merge_existing(
        self, theirs: Matching, mine: Matching, leads: list[bytes], where: tuple[str, ...]
    ) -> list[Piece | None]:
        """Return upstream's items with the patch's edits, and None for each that it removes."""
        pieces: list[Piece | None] = [Piece.of(item) for item in theirs.side]
        for i in range(len(theirs.base)):
            piece = self._counterpart(i, leads[i], theirs, mine, where)
            if i in theirs.pairs:
                pieces[theirs.pairs[i]] = piece
        return pieces

    def _counterpart(
        self, i: int, our_lead: bytes, theirs: Matching, mine: Matching, where: tuple[str, ...]
    ) -> Piece | None:
        """What becomes of one base item."""
        base = theirs.base[i]
        upstream, ours = (m.side[m.pairs[i]] if i in m.pairs else None for m in (theirs, mine))
        if upstream is None or ours is None:
            kept, lead = (upstream, upstream.lead) if upstream else (ours, our_lead)
            if kept is None and not self.absorb:
                raise AmbiguousMerge(f"both sides removed or rewrote {identity.title(base)}")
            if kept and not kept.has_code_of(base):
                one, other = ("the patch", "upstream") if upstream else ("upstream", "the patch")
                raise AmbiguousMerge(
                    f"{one} removed or rewrote {identity.title(base)}, and {other} changed it"
                )
            if kept and comments(lead + kept.core + kept.tail) != comments(
                base.lead + base.core + base.tail
            ):
                self._report_prose(where, "comment", f"it went with {identity.title(base)}")
            if upstream:
                self._report_neighbours(i - 1, i + 1, theirs, where)
            return None
        if (ours.core, ours.tail, our_lead) == (base.core, base.tail, base.lead):
            return Piece.of(upstream)

        name = identity.key(base)
        inner = (*where, name) if name else where
        lead = self._trivia(base.lead, upstream.lead, our_lead, inner)
        resolutions = len(self.merged.resolutions)
        try:
            core = self._core(base, upstream, ours, inner)
            tail = self._line_end(base.tail, upstream.tail, ours.tail, inner)
        except AmbiguousMerge as ambiguity:
            if base.kind.has_commas:
                raise
            texts = [version.core + version.tail for version in (base, upstream, ours)]
            if self.by_line(texts[0], texts[1], texts[2])[1]:
                raise
            marked, _ = self.by_line(texts[0], texts[1], texts[2], "all three")
            del self.merged.resolutions[resolutions:]
            self.merged.ambiguities.append(Note("doubt", "", " > ".join(inner), str(ambiguity)))
            return Piece(upstream, lead, marked, b"")
        if i in theirs.moved:
            self._report("moved", where, f"upstream moved {identity.title(base)} within the file")
        elif b"\n" not in base.core or not base.holes:
            self._report_neighbours(i - 1, i + 1, theirs, where)
        if core == ours.core and base.kind.has_commas:
            core = reindent(core, ours.indent, upstream.indent)
        return Piece(upstream, lead, core, tail)

    def _core(self, base: Item, upstream: Item, ours: Item, where: tuple[str, ...]) -> bytes:
        cores = base.core, upstream.core, ours.core
        if (settled := _one_sided(*cores)) is not None:
            return settled
        if b"\n" in base.core:
            text, clean = self.by_line(cores[0] + b"\n", cores[1] + b"\n", cores[2] + b"\n")
            if clean:
                return text[:-1]
        if upstream.means(ours):
            return upstream.core
        if all(map(identity.is_docstring, (base, upstream, ours))):
            self._report_prose(where, "docstring", "where both reworded a line, the patch's stays")
            return prose.merge_docstrings(*cores, self.by_line)
        try:
            core = self._inside(base, upstream, ours, where)
        except AmbiguousMerge:
            if self.absorb or not upstream.means(base):
                raise
            core = ours.core
        if upstream.means(base):
            self._report("rewrapped", where, f"upstream re-wrapped {identity.title(base)}")
        return core

    def _inside(self, base: Item, upstream: Item, ours: Item, where: tuple[str, ...]) -> bytes:
        """One side's frame, with both sides' changes in its holes."""
        if ours.frame == base.frame:
            host, guest = upstream, ours
        elif upstream.frame == base.frame and any(hole.kind.is_block for hole in base.holes):
            host, guest = ours, upstream
        else:
            raise AmbiguousMerge(f"both sides changed {identity.title(base)}")
        texts = {hole: hole.text for hole in host.holes}
        for old, changed in zip(base.holes, guest.holes, strict=True):
            if changed.text != old.text:
                hole = _same_hole(old, base, host)
                sides = (hole, changed) if host is upstream else (changed, hole)
                named = old.kind is Kind.ARGUMENTS
                texts[hole] = self.container(
                    old, *sides, (*where, f"{old.label}()") if named else where
                )
        return b"".join(a + b for a, b in zip(host.frame, [*texts.values(), b""], strict=True))

    def _trivia(self, base: bytes, upstream: bytes, ours: bytes, where: tuple[str, ...]) -> bytes:
        """Comment lines and blank lines."""
        if (settled := _one_sided_comment(base, upstream, ours)) is not None:
            return settled
        text, clean = self.by_line(base, upstream, ours)
        if clean:
            return text
        self._report_prose(where, "comment", "both wordings are kept")
        return prose.merge_comments(base, upstream, ours, self.by_line)

    def _line_end(self, base: bytes, upstream: bytes, ours: bytes, where: tuple[str, ...]) -> bytes:
        """What follows the code on a line."""
        if (settled := _one_sided_comment(base, upstream, ours)) is not None:
            return settled
        self._report_prose(where, "comment", "both wordings are kept")
        return prose.merge_line_ends(upstream, ours)

    def _report_prose(self, where: tuple[str, ...], kind: str, result: str) -> None:
        self.has_merged_prose = True
        self._report(kind, where, f"both sides changed a {kind}; {result}")

    def _report_insertion(
        self, insertion: Insertion, theirs: Matching, newcomers: list[Item], where: tuple[str, ...]
    ) -> None:
        if newcomers:
            first, second = (_titles(items) for items in (newcomers, insertion.items))
            detail = f"upstream added {first} where the patch adds {second}; both are kept"
            is_second = not insertion.replaces and placement.follows(insertion, newcomers[0])
            order = ", upstream's first" if is_second else ""
            self._report("both-added", where, detail + order)
        else:
            self._report_neighbours(insertion.after, insertion.before, theirs, where)

    def _report_neighbours(
        self, above: int, below: int, theirs: Matching, where: tuple[str, ...]
    ) -> None:
        for i, touching in (above, -1), (below, 0):
            if not 0 <= i < len(theirs.base):
                continue
            old = theirs.base[i]
            new = theirs.side[theirs.pairs[i]] if i in theirs.pairs else None
            if new is None:
                verb = "replaced or removed"
            elif new.core.splitlines()[touching] == old.core.splitlines()[touching]:
                continue
            elif new.means(old):
                verb = "re-wrapped"
            else:
                verb = "edited"
            detail = f"upstream {verb} the neighbouring {identity.title(old)}"
            self._report("neighbour", where, detail)

    def _report(self, kind: str, where: tuple[str, ...], detail: str) -> None:
        if (finding := Note(kind, "", " > ".join(where), detail)) not in self.merged.resolutions:
            self.merged.resolutions.append(finding)


def _leads_and_insertions(
    base: Container, ours: Container, mine: Matching
) -> tuple[list[bytes], list[tuple[Insertion, bytes]]]:
    """Return the patch's lines above each base item, and its insertions with what they took."""
    leads = [
        ours.items[mine.pairs[i]].lead if i in mine.pairs else b"" for i in range(len(base.items))
    ]
    leads.append(ours.parts.footer)
    base_leads = [*(item.lead for item in base.items), base.parts.footer]
    insertions = []
    for insertion in placement.insertions(mine):
        insertions.append((insertion, _give_back_lead(insertion, base_leads, leads)))
    return leads, insertions


def _insert(
    insertion: Insertion, slots: list[list[Piece]], place: int, taken_over: bytes, next_lead: bytes
) -> None:
    """Put the patch's new items at the start of a slot, with the right lines above them."""
    inserted = [Piece.of(item) for item in insertion.items]
    following = slots[place][0] if slots[place] else None
    if following and following.lead.startswith(taken_over):
        following.lead = following.lead.removeprefix(taken_over)
    else:
        inserted[0].lead = inserted[0].lead.removeprefix(taken_over)
    if insertion.after < 0 < place and not inserted[0].lead and not next_lead.strip():
        inserted[0].lead = next_lead  # No longer first, it needs blank lines too.
    slots[place][:0] = inserted


def _one_sided(base: bytes, upstream: bytes, ours: bytes) -> bytes | None:
    """Return the result if at most one side made a change, and else None."""
    if ours in (base, upstream):
        return upstream
    if upstream == base:
        return ours
    return None


def _one_sided_comment(base: bytes, upstream: bytes, ours: bytes) -> bytes | None:
    """Return the result if at most one side changed more than the spacing, and else None."""
    if (settled := _one_sided(base, upstream, ours)) is not None:
        return settled
    if tokens(ours) in (tokens(base), tokens(upstream)):
        return upstream
    return ours if tokens(upstream) == tokens(base) else None


def _titles(items: list[Item]) -> str:
    named = [identity.title(item) for item in items if not identity.is_docstring(item)]
    more = f" and {len(named) - 3} more" if len(named) > 3 else ""
    return ", ".join(named[:3]) + more or "a docstring"


def _give_back_lead(insertion: Insertion, base: list[bytes], ours: list[bytes]) -> bytes:
    """Inserting below a comment makes it the insertion's. Give it back, and return it."""
    old, left = base[insertion.before], ours[insertion.before]
    taken = old.removesuffix(left)
    if (
        insertion.replaces
        or not old.endswith(left)
        or not insertion.items[0].lead.startswith(taken)
    ):
        return b""
    ours[insertion.before] = old
    return taken


def _same_hole(hole: Container, base: Item, host: Item) -> Container:
    """The host's version of a container, if there can be no mistake about it."""
    if host.frame == base.frame:
        return host.holes[base.holes.index(hole)]
    old, new = ([h.label for h in item.holes if h.kind.is_block] for item in (base, host))
    for other in host.holes:
        if hole.kind.is_block and old.count(hole.label) == 1 == new.count(hole.label):
            fits = other.kind.is_block and other.label == hole.label
        else:
            is_new_condition = hole.kind.is_block and other.label not in old
            fits = other.path == hole.path and len(old) == len(new)
            fits = fits and (other.label == hole.label or is_new_condition)
        is_sole = hole.kind in (Kind.PARAMETERS, Kind.DECORATORS)
        if fits and (is_sole or not hole.items or Matching(hole.items, other.items).pairs):
            return other
    raise AmbiguousMerge(f"both sides changed {identity.title(base)}")
