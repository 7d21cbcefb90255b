"""Make a patch's change to a function, class or table in the place to which upstream moved it."""

import ast
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from vllm_fork.git import Repository
from vllm_fork.merge import three_way
from vllm_fork.merge.note import Note
from vllm_fork.merge.syntax import identity, merge, outline
from vllm_fork.merge.syntax.matching import ALIKE, similarity
from vllm_fork.merge.syntax.outline import Container, Item
from vllm_fork.merge.syntax.source import AmbiguousMerge, Source, reindent, tokens
from vllm_fork.pysource import modules, renames
from vllm_fork.pysource.nodes import Definition, Name, name_of
from vllm_fork.pysource.symbols import Symbol
from vllm_fork.pysource.tracking import SymbolTracker
from vllm_fork.text import IrregularText, plain, saved_like

_ASSIGNMENT = ast.Assign | ast.AnnAssign
_LEAST_LEFT = 0.2
"""The share of its words that a definition must keep for a merge with it to mean anything."""


@dataclass(frozen=True)
class Move:
    """A definition that upstream moved."""

    old_path: str
    old: Name
    path: str
    new: Name

    def __str__(self) -> str:
        return f"{self.path}, as `{'.'.join(self.new)}`" if self.new != self.old else self.path


class MoveFollower:
    """Makes the patch's changes to moved definitions in the places where they now are."""

    def __init__(self, repository: Repository, base: str, onto: str, merged: str) -> None:
        self.repository, self.onto, self.merged = repository, onto, merged
        self.tracker = SymbolTracker(repository, base, onto)
        self.by_line = partial(three_way.merge_lines, repository)
        self.texts: dict[str, bytes] = {}
        """The files that differ from what `merged` holds."""
        self.moves: list[Move] = []
        self.notes: list[Note] = []

    def follow(self, old_path: str, base: bytes, upstream: bytes, ours: bytes) -> bytes:
        """Apply our changes to moved definitions, and return our file without those changes."""
        before, there, after = (_definitions(plain(t)) for t in (base, upstream, ours))
        undone: list[tuple[Name, Item, Item]] = []
        received = []
        for name, old in before.items():
            new = after.get(name)
            inside_moved = any(name[: len(done)] == done for done, _, _ in undone)
            if not new or new.core == old.core or inside_moved:
                continue
            if name in there and similarity(old.tokens, there[name].tokens) >= ALIKE:
                continue
            if move := self._destination(old_path, name, old):
                received.append((move, self._apply(move, old, new)))
                undone.append((name, new, old))
        text = plain(ours)
        for _, new, old in reversed(undone):
            text = text[: new.start] + old.core + text[new.end :]
        if undone:
            text = self._take_imports_along(plain(base), text, received)
        return saved_like(ours, text) if undone else ours

    def _text(self, path: str) -> bytes:
        return self.texts[path] if path in self.texts else self._read(self.merged, path)

    def _read(self, tree: str, path: str) -> bytes:
        return self.repository.read(tree, path) or b""

    def _destination(self, old_path: str, name: Name, old: Item) -> Move | None:
        """The new definition to which the old one's users are now led, if it took over no other."""
        tracker, symbol = self.tracker, Symbol(modules.name_of_file(old_path), name)
        title, places = f"`{'.'.join(name)}`", sorted(tracker.locate(symbol))
        if not places and (paths := tracker.same_name(symbol)):
            raise AmbiguousMerge(
                f"{title} may have moved to {' and to '.join(paths[:3])}, "
                "but no import or caller leads there"
            )
        is_renamable = not places and len(name) == 1 and isinstance(old.node, Definition)
        if is_renamable and (renamed := renames.find(tracker.old, tracker.new, symbol)):
            places = [renamed]
        moves = [Move(old_path, name, tracker.new.path(p.module) or str(p), p.name) for p in places]
        if len(moves) > 1:
            raise AmbiguousMerge(f"{title} may have moved to {' and to '.join(map(str, moves))}")
        if not moves or (moves[0].path, moves[0].new) == (old_path, name):
            return None
        (move,), (place,) = moves, places
        new = _definitions(self._read(self.onto, move.path)).get(move.new)
        if not new or similarity(old.tokens, new.tokens) < _LEAST_LEFT:
            return None
        if place != symbol and tracker.was_there(symbol, place):
            raise AmbiguousMerge(f"{title} gave way to `{place}`, which was there before")
        if other := tracker.other_user(symbol, place):
            raise AmbiguousMerge(f"{title} moved to {move}, where `{other}` would change with it")
        return move

    def _apply(self, move: Move, old: Item, new: Item) -> set[bytes]:
        """Merge at the new place. Returns the words that the patch brings there."""
        saved = self._text(move.path)
        text = plain(saved)
        if (target := _definitions(text).get(move.new)) is None:
            raise AmbiguousMerge(f"`{'.'.join(move.old)}` moved to {move}, which cannot be parsed")
        header = b"class _:\n" if target.indent else b""
        base, upstream, ours = (
            header
            + reindent(b"\n" + _with_new_name(item.core, move), item.indent, target.indent)[
                1:
            ].rstrip(b"\n")
            + b"\n"
            for item in (old, target, new)
        )
        result, clean = self.by_line(base, upstream, ours)
        if not clean:
            merged = merge.merge(base, upstream, ours, self.by_line)
            if merged.ambiguities or merged.text is None:
                raise AmbiguousMerge(
                    f"`{'.'.join(move.old)}` moved to {move}, and {merged.ambiguities[0].detail}"
                )
            result = merged.text
            self.notes += [
                replace(note, path=move.path, where=".".join(move.new))
                for note in merged.resolutions
            ]
        core = result.removeprefix(header)
        core = core if target.core.endswith(b"\n") else core.removesuffix(b"\n")
        self.texts[move.path] = saved_like(saved, text[: target.start] + core + text[target.end :])
        self.moves.append(move)
        detail = f"upstream moved it to {move}, and the patch's change followed"
        self.notes.append(Note("moved", move.old_path, ".".join(move.old), detail))
        return set(tokens(new.core))

    def _take_imports_along(
        self, base: bytes, ours: bytes, received: list[tuple[Move, set[bytes]]]
    ) -> bytes:
        """An import that the patch added for code that moved goes where that code went."""
        had = {claim for item in _imports(base) for claim in identity.claims(item)}
        for item in reversed(_imports(ours)):
            node = item.node
            assert isinstance(node, ast.Import | ast.ImportFrom)
            added = [alias for alias in node.names if name_of(alias) not in had]
            left = []
            for alias in added:
                word = str(name_of(alias)).partition(".")[0].encode()
                needy = [m for m, words in received if word in words and m.path != m.old_path]
                for move in needy:
                    self._add_import(move, node, alias, item if len(node.names) == 1 else None)
                if not needy or word in tokens(ours[: item.start] + ours[item.end :]):
                    left.append(alias)
            if added == node.names and not left:
                ours = _without(ours, item, base)
        return ours

    def _add_import(
        self, move: Move, node: ast.Import | ast.ImportFrom, alias: ast.alias, whole: Item | None
    ) -> None:
        folders = {posixpath.dirname(path) for path in (move.old_path, move.path)}
        if getattr(node, "level", 0) and len(folders) > 1:
            raise AmbiguousMerge(
                f"the patch's relative import of `{alias.name}` cannot follow it to {move}"
            )
        single = type(node)(**{**dict(ast.iter_fields(node)), "names": [alias]})
        saved = self._text(move.path)
        text, name = plain(saved), name_of(alias)
        items = outline.module_container(Source(text)).items
        for other in items:
            if name in identity.claims(other):
                same = getattr(other.node, "module", None) == getattr(node, "module", None)
                if same and ast.dump(alias) in map(ast.dump, getattr(other.node, "names", [])):
                    return
                raise AmbiguousMerge(f"`{name}` means something else in {move.path}")
        above = 0
        while identity.is_import(items[above]) or identity.is_docstring(items[above]):
            above += 1
        last = items[above - 1] if above else None
        place = last.end + len(last.tail) if last else items[0].start
        line = whole.core + whole.tail if whole else ast.unparse(single).encode() + b"\n"
        self.texts[move.path] = saved_like(saved, text[:place] + line + text[place:])
        detail = f"the patch's import of `{name}` followed `{'.'.join(move.new)}` here"
        self.notes.append(Note("moved", move.path, "", detail))


def _with_new_name(code: bytes, move: Move) -> bytes:
    """A definition under the name that upstream has given it."""
    old, new = move.old[-1].encode(), move.new[-1].encode()
    return (
        re.sub(rb"\b(class|def) +%b\b" % old, rb"\1 " + new, code, count=1) if old != new else code
    )


def _definitions(text: bytes) -> dict[Name, Item]:
    """Functions, classes and module-level variables, each class before its members."""

    def walk(block: Container, outer: Name) -> Iterator[tuple[Name, Item]]:
        names = identity.keys(block.items)
        for name, item in zip(names, block.items, strict=True):
            is_definition = isinstance(item.node, Definition)
            is_table = not outer and name != "__all__" and isinstance(item.node, _ASSIGNMENT)
            if (
                name
                and re.fullmatch(r"\w+", name)
                and names.count(name) == 1
                and (is_definition or is_table)
            ):
                yield (*outer, name), item
                if isinstance(item.node, ast.ClassDef):
                    for body in (hole for hole in item.holes if hole.kind.is_block):
                        yield from walk(body, (*outer, name))

    try:
        return dict(walk(outline.module_container(Source(plain(text))), ()))
    except (AmbiguousMerge, IrregularText):
        return {}


def _imports(text: bytes) -> list[Item]:
    return list(filter(identity.is_import, outline.module_container(Source(text)).items))


def _without(text: bytes, item: Item, base: bytes) -> bytes:
    """Remove a statement that the patch added, and the blank lines that it added with it."""
    above, below = text[: item.start - len(item.lead)], text[item.end + len(item.tail) :]
    previous = above[above.rfind(b"\n", 0, -1) + 1 :]
    rest = below.lstrip(b"\n")
    for gap in (item.lead, b"", b"\n", b"\n\n"):
        if b"\n" + previous + gap + rest.partition(b"\n")[0] in b"\n" + base:
            return above + gap + rest
    return above + item.lead + below
