"""Where a definition of the old release is in the new one.

Only an import, a re-export, a caller or a base class counts as evidence. Upstream copies whole
files to start new ones, so a definition of the same name and shape proves nothing.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache

from vllm_fork.git import GITLINK, Change, Entry, Repository
from vllm_fork.pysource import imports, modules, sources, symbols
from vllm_fork.pysource.modules import Modules
from vllm_fork.pysource.nodes import Definition, dotted
from vllm_fork.pysource.parsing import parse
from vllm_fork.pysource.symbols import Symbol
from vllm_fork.text import decode, encode

_DEFINED = re.compile(rb"\n(?=\w)(?:(?:class|def|async def) +(\w+)|(\w+) *[:=])")
_MODULE = re.compile(rb"from ([\w.]+) +import ")
_NAMES = re.compile(rb"import (\([^)]*|.*)")


class SymbolTracker:
    """Answers for one pair of trees."""

    def __init__(self, repository: Repository, old: str, new: str) -> None:
        self.repository = repository
        self.old, self.new = Modules(repository, old), Modules(repository, new)
        self._known: dict[Symbol, set[Symbol]] = {}
        self._changed: dict[str, list[Change]] = {}

    def locate(self, symbol: Symbol) -> set[Symbol]:
        """Return where the users of an old definition are now led, which may be nowhere."""
        if symbol not in self._known:
            self._known[symbol] = set()  # Two functions may each be the other's only caller.
            find = self._of_member if len(symbol.name) > 1 else self._of_top_level
            self._known[symbol] = find(symbol)
        return self._known[symbol]

    def same_name(self, symbol: Symbol) -> list[str]:
        """Return the files that have gained a definition of this top-level name. It is a hint."""
        name, *inner = symbol.name
        if inner:
            return []
        changes = self._changed_near(symbol.module)
        sources.load(
            self.repository, (c.new.id for c in changes if c.new and c.new.mode != GITLINK)
        )
        return [
            change.path
            for change in changes
            if self._defines(change.new, name) and not self._defines(change.old, name)
        ]

    def was_there(self, symbol: Symbol, place: Symbol) -> bool:
        """Return whether `place` stood beside the definition before, or was what it overrode."""
        if symbols.definition(self.old, place):
            return True
        owner = Symbol(symbol.module, symbol.name[:-1])
        if not owner.name or Symbol(place.module, place.name[:-1]) in self.locate(owner):
            return False
        ancestors = symbols.lineage(self.old, owner)[1:]
        return symbols.member(self.old, ancestors, symbol.name[-1]) is not None

    def other_user(self, symbol: Symbol, place: Symbol) -> Symbol | None:
        """Return another definition that `place` stands for too, now that upstream shares it."""
        if len(symbol.name) > 1:
            owners = self.locate(Symbol(symbol.module, symbol.name[:-1]))
            return self._other_subclass(owners, Symbol(place.module, place.name[:-1]))
        for change in self._changed_near(symbol.module):
            twin = Symbol(modules.name_of_file(change.path), symbol.name)
            is_twin = twin != symbol and self._defines(change.old, symbol.name[0])
            if is_twin and symbols.definition(self.old, twin) and place in self.locate(twin):
                return twin
        return None

    def importers(self, module: str) -> Iterator[Change]:
        """Yield the files that seem to have imported from a module, and that upstream changed."""
        leaf, inside = module.rpartition(".")[2], f"{module.replace('.', '/')}/"
        for change in self._changed_near(module):
            if (
                change.old
                and change.new
                and (
                    change.path.startswith(inside)
                    or leaf in _imported_words(self.repository, change.old)
                )
            ):
                yield change

    def by_importers(self, symbol: Symbol) -> Iterator[Symbol]:
        """Yield what a name leads to in the files where it no longer leads to the definition."""
        (name,) = symbol.name
        for change in self.importers(symbol.module):
            if change.old and encode(name) in sources.read(self.repository, change.old):
                before = self._meanings(self.old, change.path, name)
                after = self._meanings(self.new, change.path, name) if symbol in before else before
                if symbol not in after:
                    yield from after - before

    def _of_top_level(self, symbol: Symbol) -> set[Symbol]:
        now = symbols.resolve(self.new, symbol)
        if now == symbol:
            return {self._wrapped(symbol) or symbol}
        if now:
            return {now}
        changes = self._changed_near(symbol.module)
        if not any(self._defines(change.new, symbol.name[0]) for change in changes):
            return set()
        return {*self.by_importers(symbol), *self._by_neighbours(symbol)}

    def _of_member(self, symbol: Symbol) -> set[Symbol]:
        owners = self.locate(Symbol(symbol.module, symbol.name[:-1]))
        lineages = (symbols.lineage(self.new, owner) for owner in owners)
        return {
            m for lineage in lineages if (m := symbols.member(self.new, lineage, symbol.name[-1]))
        }

    def _wrapped(self, symbol: Symbol) -> Symbol | None:
        """The function of the same name that a function now does nothing but call."""
        node = symbols.definition(self.new, symbol)
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return None
        *opening, last = node.body
        value = getattr(last, "value", None)
        call = value.value if isinstance(value, ast.Await) else value
        if not isinstance(call, ast.Call) or not dotted(call.func):
            return None
        if not all(
            isinstance(statement, ast.Import | ast.ImportFrom | ast.Expr) for statement in opening
        ):
            return None
        path = self.new.path(symbol.module) or ""
        called = symbols.resolve_within(self.new, path, node, dotted(call.func))
        return called if called and called.name == symbol.name else None

    def _meanings(self, tree: Modules, path: str, name: str) -> set[Symbol]:
        text = self.repository.read(tree.tree, path) or b""
        uses = imports.used_symbols(path, text)
        named = [use for use in uses if use.name[-1:] == (name,)]
        named.append(Symbol(modules.name_of_file(path), (name,)))
        return {meaning for use in named if (meaning := symbols.resolve(tree, use))}

    def _by_neighbours(self, symbol: Symbol) -> Iterator[Symbol]:
        """What the name leads to now in its callers from the same file, wherever those went."""
        module = parse(self.old.source(symbol.module) or b"")
        for caller in module.body if module else []:
            if not isinstance(caller, Definition) or (caller.name,) == symbol.name:
                continue
            if symbol.name not in map(dotted, ast.walk(caller)):
                continue
            for place in self.locate(Symbol(symbol.module, (caller.name,))):
                node, path = symbols.definition(self.new, place), self.new.path(place.module)
                if node and path:
                    used = {n for n in map(dotted, ast.walk(node)) if n[-1:] == symbol.name}
                    meanings = (symbols.resolve_within(self.new, path, node, n) for n in used)
                    yield from (
                        meaning for meaning in meanings if meaning and meaning.name == symbol.name
                    )

    def _other_subclass(self, owners: set[Symbol], base: Symbol) -> Symbol | None:
        """A class that inherits from `base`, or from a class between it and the owner."""
        for owner in owners - {base}:
            line = symbols.lineage(self.new, owner)
            for ancestor in line[1:]:
                if ancestor.name and base in symbols.lineage(self.new, ancestor):
                    for subclass in self._subclasses(ancestor):
                        if subclass not in line:
                            return subclass
        return None

    def _subclasses(self, base: Symbol) -> Iterator[Symbol]:
        folder = modules.top_folder(self.new.path(base.module))
        for path in modules.mentioners(self.repository, self.new.tree, base.name[-1:], folder):
            for node, _ in modules.top_level(self.repository.read(self.new.tree, path) or b""):
                if isinstance(node, ast.ClassDef):
                    subclass = Symbol(modules.name_of_file(path), (node.name,))
                    if base in symbols.bases(self.new, subclass):
                        yield subclass

    def _changed_near(self, module: str) -> list[Change]:
        """The changed files of a module's top-level package."""
        folder = modules.top_folder(self.old.path(module))
        if folder not in self._changed:
            self._changed[folder] = [
                change
                for change in self.repository.changes(self.old.tree, self.new.tree)
                if change.path.endswith(".py") and folder in (".", modules.top_folder(change.path))
            ]
        return self._changed[folder]

    def _defines(self, entry: Entry | None, name: str) -> bool:
        return entry is not None and name in _defined_words(self.repository, entry)


# These two only choose the few files to parse. Every patch of a series asks about the same ones.
@cache
def _defined_words(repository: Repository, entry: Entry) -> frozenset[str]:
    matches = _DEFINED.findall(b"\n" + sources.read(repository, entry))
    return frozenset(decode(function or variable) for function, variable in matches)


@cache
def _imported_words(repository: Repository, entry: Entry) -> frozenset[str]:
    text = sources.read(repository, entry)
    parts = [*_MODULE.findall(text), *_NAMES.findall(text)]
    return frozenset(re.findall(r"\w+", decode(b" ".join(parts))))
