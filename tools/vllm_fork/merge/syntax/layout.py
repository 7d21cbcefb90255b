"""Write a merged container in upstream's layout."""

from dataclasses import dataclass

from vllm_fork.merge.syntax.outline import Container, Item, Kind
from vllm_fork.merge.syntax.source import reindent

_STEP = b"    "


@dataclass
class Piece:
    """An item of the result, with the version of it that gave its indentation."""

    origin: Item
    lead: bytes
    core: bytes
    tail: bytes

    @classmethod
    def of(cls, item: Item) -> "Piece":
        return cls(item, item.lead, item.core, item.tail)


def render(
    pieces: list[Piece], header: bytes, footer: bytes, upstream: Container, ours: Container
) -> bytes:
    """Return the text of a merged container, in upstream's layout."""
    if not upstream.kind.has_commas:
        return b"".join(piece.lead + piece.core + piece.tail for piece in pieces) + footer
    has_comments = b"#" in header + footer + b"".join(piece.lead + piece.tail for piece in pieces)
    we_exploded = _is_exploded(ours) and b"\n" not in upstream.text
    if has_comments or we_exploded or _is_exploded(upstream) or not upstream.items:
        return _one_on_each_line(pieces, header, footer, upstream)
    return _flowing(pieces, upstream)


def _is_exploded(container: Container) -> bool:
    return bool(container.parts.header) and all(item.tail for item in container.items)


def _one_on_each_line(pieces: list[Piece], header: bytes, footer: bytes, like: Container) -> bytes:
    source, is_bare = like.source, like.kind is Kind.NAMES and like.text[:1] != b"("
    opening, closing = (b"(", b")") if is_bare else (like.text[:1], like.text[-1:])
    outer = source.indent(like.start)
    inner = like.items[0].indent if like.items and like.parts.header else outer + _STEP
    if like.text[:-1].rstrip(b" \t").endswith(b"\n"):
        outer = source.indent(like.end - 1)
    lines = [opening, header or b"\n"]
    for piece in pieces:
        old = piece.origin.indent
        lead = reindent(b"\n" + piece.lead, old, inner)[1:]
        ends_as_before = piece is pieces[-1] and like.items[-1:] == [piece.origin]
        omit = ends_as_before and _is_exploded(like) and not _needs_comma(pieces, like)
        comma = b"" if omit and b"," not in _after_last(like).partition(b"#")[0] else b","
        lines += [lead, inner, reindent(piece.core, old, inner), comma, piece.tail or b"\n"]
    return b"".join([*lines, footer, outer, closing])


def _flowing(pieces: list[Piece], like: Container) -> bytes:
    """Upstream's elements keep their line breaks, and ours join the line that they follow."""
    text, first = like.source.text, like.items[0]
    gaps = {
        item: text[previous.end : item.start]
        for previous, item in zip(like.items, like.items[1:], strict=False)
    }
    cores = [gaps.get(piece.origin, b", ") + piece.core for piece in pieces[1:]]
    ending = _after_last(like)
    if not pieces:
        return like.text[:1] + like.text[-1:]
    if _needs_comma(pieces, like) and b"," not in ending:
        ending = b"," + ending
    elif _needs_comma(like.items, like):
        ending = ending.replace(b",", b"", len(pieces) > 1)
    return b"".join([text[like.start : first.start], pieces[0].core, *cores, ending])


def _after_last(container: Container) -> bytes:
    return container.source.text[container.items[-1].end : container.end]


def _needs_comma(members: list[Piece] | list[Item], like: Container) -> bool:
    return len(members) == 1 and like.kind in (Kind.TUPLE, Kind.CHOICES) and like.text[:1] == b"("
