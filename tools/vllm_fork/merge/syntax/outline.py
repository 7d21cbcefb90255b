"""Source as containers of items: statements in blocks, and elements between brackets.

An item's text is a frame with holes, and each hole is another container.
"""

import ast
import enum
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from vllm_fork.merge.syntax.source import AmbiguousMerge, Source, comments, tokens
from vllm_fork.pysource.nodes import Definition, is_unordered

Nodes = tuple[ast.AST, ...]
NodePath = tuple[str | int, ...]

_SPACE = re.compile(rb"(?:\s|#.*|\\\n)*")
_REST_OF_LINE = re.compile(rb"[ \t]*(?:#.*)?\n")


class Kind(enum.Enum):
    """What sort of container something is."""

    MODULE = "module"
    CLASS = "class"
    FUNCTION = "function"
    DECORATORS = "decorators"
    LIST = "list"
    TUPLE = "tuple"
    SET = "set"
    DICT = "dict"
    CHOICES = "choices"
    """`__all__`, `Literal[...]` and what `in` searches, where order means nothing."""
    NAMES = "imported names"
    ARGUMENTS = "arguments"
    PARAMETERS = "parameters"

    @property
    def is_block(self) -> bool:
        return self in (Kind.MODULE, Kind.CLASS, Kind.FUNCTION)

    @property
    def has_commas(self) -> bool:
        return not self.is_block and self is not Kind.DECORATORS


@dataclass(eq=False)
class Item:
    """A statement in a block, or an element between brackets."""

    source: Source
    kind: Kind
    """That of its container."""
    nodes: Nodes
    start: int
    end: int
    lead: bytes = b""
    """The comment lines and blank lines above it."""
    tail: bytes = b""
    """The rest of its last line, after any comma."""

    @cached_property
    def core(self) -> bytes:
        return self.source.text[self.start : self.end]

    @cached_property
    def tokens(self) -> tuple[bytes, ...]:
        return tuple(tokens(self.core))

    @property
    def node(self) -> ast.AST | None:
        return self.nodes[0] if self.nodes else None

    @property
    def indent(self) -> bytes:
        return self.source.indent(self.start)

    def means(self, other: "Item") -> bool:
        """Return whether the two differ in layout at most."""
        return self.has_code_of(other) and comments(self.core) == comments(other.core)

    def has_code_of(self, other: "Item") -> bool:
        """Return whether the two differ in layout and comments at most."""
        return self.core == other.core or (
            [*map(ast.dump, self.nodes)] == [*map(ast.dump, other.nodes)]
        )

    @cached_property
    def holes(self) -> list["Container"]:
        containers = (
            c for n, node in enumerate(self.nodes) for c in _holes(self, node, (n,), None)
        )
        return sorted(containers, key=lambda container: (container.start, container.end))

    @cached_property
    def frame(self) -> list[bytes]:
        """The text before, between and after the holes."""
        edges = [self.start, *(e for c in self.holes for e in (c.start, c.end)), self.end]
        return [self.source.text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]


@dataclass(eq=False)
class Container:
    """A block or a pair of brackets, with the items in it."""

    source: Source
    kind: Kind
    path: NodePath
    label: str
    """What it belongs to within its item: the function that is called, or a branch's condition."""
    start: int
    end: int
    members: Sequence[Nodes]

    @property
    def text(self) -> bytes:
        return self.source.text[self.start : self.end]

    @cached_property
    def parts(self) -> "Parts":
        return _elements(self) if self.kind.has_commas else _lines(self)

    @property
    def items(self) -> list[Item]:
        return self.parts.items


@dataclass(frozen=True)
class Parts:
    items: list[Item]
    footer: bytes
    """The comment lines and blank lines after the last item."""
    header: bytes = b""
    """The rest of the line that the opening bracket is on, if no element is on it."""


def module_container(source: Source) -> Container:
    """Return the container of a file's top-level statements."""
    body = _by_line(source.module.body)
    return Container(source, Kind.MODULE, (), "", 0, len(source.text), body)


def _by_line(statements: Sequence[ast.stmt]) -> list[Nodes]:
    """Statements that semicolons join are one item."""
    groups: list[list[ast.stmt]] = []
    for statement in statements:
        if groups and groups[-1][-1].end_lineno == statement.lineno:
            groups[-1].append(statement)
        else:
            groups.append([statement])
    return [tuple(group) for group in groups]


def _first_line(source: Source, node: ast.AST) -> int:
    decorators = getattr(node, "decorator_list", None)
    return source.line_start(source.start(decorators[0] if decorators else node))


def _end_of_block(source: Source, last: ast.AST, indent: bytes) -> int:
    """Comments after the last statement belong to the block if they are indented as it is."""
    end = source.line_end(source.end(last))
    comments = re.compile(rb"(?:\s*?(?<=\n)%b[ \t]*#.*\n)*" % indent).match(source.text, end)
    return comments.end() if comments else end


def _lines(container: Container) -> Parts:
    source, items, position = container.source, [], container.start
    for nodes in container.members:
        start, end = _first_line(source, nodes[0]), source.end(nodes[-1])
        stop = source.line_end(end)
        item = Item(source, container.kind, nodes, start, end, source.text[position:start])
        if hasattr(nodes[-1], "body") and isinstance(nodes[-1], ast.stmt):
            item.end = stop = _end_of_block(source, nodes[-1], item.indent + rb"[ \t]")
        item.tail, position = source.text[item.end : stop], stop
        items.append(item)
    return Parts(items, source.text[position : container.end])


def _elements(container: Container) -> Parts:
    source, text = container.source, container.source.text
    bare = container.kind is Kind.NAMES and not container.text.startswith(b"(")
    position, limit = container.start + (not bare), container.end - (not bare)
    pending = [node for nodes in container.members for node in nodes][::-1]

    def rest_of_line() -> bytes:
        nonlocal position
        rest = _REST_OF_LINE.match(text, position, limit)
        position = rest.end() if rest else position
        return rest[0] if rest else b""

    header, items = rest_of_line(), []
    while (start := _skip(text, position, limit)) < limit:
        lead, nodes, end = text[position:start].rstrip(b" \t"), [], start
        while (position := _skip(text, end, limit)) < limit and text[position] != ord(","):
            end = position + 1
            if pending and source.start(pending[-1]) <= position:
                nodes.append(pending.pop())
                end = source.end(nodes[-1])
        if position < limit and b"#" in text[end:position]:
            raise AmbiguousMerge("a comment stands between an element and its comma")
        position = position + 1 if position < limit else end
        items.append(Item(source, container.kind, tuple(nodes), start, end, lead, rest_of_line()))
    return Parts(items, text[position:limit].rstrip(b" \t"), header)


def _skip(text: bytes, position: int, limit: int) -> int:
    space = _SPACE.match(text, position, limit)
    return space.end() if space else position


def _holes(
    item: Item, node: ast.AST, path: NodePath, parent: ast.AST | None
) -> Iterator[Container]:
    """The outermost containers at or below `node`."""
    source = item.source
    if isinstance(node, ast.JoinedStr | ast.Lambda | ast.match_case):
        children: list[tuple[str, object]] = []
        if isinstance(node, ast.Lambda):
            children = [("body", node.body)]
    else:
        children = list(ast.iter_fields(node))
    if bracketed := _bracketed(source, node, path, parent):
        yield bracketed
        children = [(name, child) for name, child in children if name in ("func", "value")]
    for name, child in children:
        if name == "decorator_list" and isinstance(child, list):
            start, end = _first_line(source, node), source.line_start(source.start(node))
            yield Container(source, Kind.DECORATORS, (name,), "", start, end, [(d,) for d in child])
        elif isinstance(child, ast.arguments):
            yield from _parameters(source, node, child)
        elif isinstance(child, ast.AST):
            yield from _holes(item, child, (*path, name), node)
        elif isinstance(child, list) and child:
            first = child[0]
            is_elif = isinstance(first, ast.If) and source.text.startswith(
                b"elif", source.start(first)
            )
            if isinstance(child[0], ast.stmt) and not is_elif:
                yield from _block(item, node, (*path, name), child)
            else:
                for index, element in enumerate(child):
                    if isinstance(element, ast.AST):
                        yield from _holes(item, element, (*path, name, index), node)


def _block(item: Item, owner: ast.AST, path: NodePath, body: list[ast.stmt]) -> Iterator[Container]:
    source = item.source
    if source.text[source.line_start(source.start(body[0])) : source.start(body[0])].strip():
        return  # It shares a line with its header.
    start = _first_line(source, body[0])
    end = _end_of_block(source, body[-1], source.indent(start))
    while source.text[(above := source.line_start(start - 1)) : start].strip()[:1] in (b"", b"#"):
        start = above
    kind = item.kind
    if isinstance(owner, Definition):
        kind = Kind.CLASS if isinstance(owner, ast.ClassDef) else Kind.FUNCTION
    condition = getattr(owner, "test", None) or getattr(owner, "type", None)
    label = f"{path[-1]} {ast.unparse(condition)}" if condition else str(path[-1])
    yield Container(source, kind, path, label, start, end, _by_line(body))


def _parameters(source: Source, function: ast.AST, given: ast.arguments) -> Iterator[Container]:
    nodes = sorted(ast.iter_child_nodes(given), key=source.start)
    opening = re.compile(rb"(async\s+)?def\s+[^\s(\[]+\s*\(").match(
        source.text, source.start(function)
    )
    if not opening:
        return
    # The closing bracket is the one that balances those around the last annotation or default.
    depth, position = 1, opening.end()
    for node in nodes:
        between = _uncommented(source.text[position : source.start(node)])
        depth, position = depth + between.count(b"(") - between.count(b")"), source.end(node)
    for token in re.compile(rb"#.*|[()]").finditer(source.text, position):
        depth += (token[0] == b"(") - (token[0] == b")")
        if not depth:
            start, members = opening.end() - 1, [(node,) for node in nodes]
            yield Container(source, Kind.PARAMETERS, ("args",), "", start, token.end(), members)
            return


def _uncommented(text: bytes) -> bytes:
    return re.sub(rb"#.*", b"", text)


def _bracketed(
    source: Source, node: ast.AST, path: NodePath, parent: ast.AST | None
) -> Container | None:
    label, members, after = "", [], None
    match node:
        case ast.Call(args=[ast.GeneratorExp() as only]) if source.end(only) == source.end(node):
            return None
        case ast.Call():
            kind, label, after = Kind.ARGUMENTS, ast.unparse(node.func), node.func
            members = sorted([*node.args, *node.keywords], key=source.start)
        case ast.Subscript() if ast.unparse(node.value).rpartition(".")[2] == "Literal":
            kind, label, after = Kind.CHOICES, "Literal", node.value
            members = (
                [*getattr(node.slice, "elts", ())] if _is_bare(source, node.slice) else [node.slice]
            )
        case ast.Dict():
            kind = Kind.DICT
            members = [n for pair in zip(node.keys, node.values, strict=True) for n in pair if n]
        case ast.List() | ast.Set() | ast.Tuple() if not _is_bare(source, node):
            kind = Kind.CHOICES if is_unordered(parent) else Kind(type(node).__name__.lower())
            members = list(node.elts)
        case ast.ImportFrom():
            head = re.compile(rb"(?s).*?\bimport\b\s*").match(source.text, source.start(node))
            assert head is not None
            names = [(name,) for name in node.names]
            label = "." * node.level + (node.module or "")
            return Container(source, Kind.NAMES, path, label, head.end(), source.end(node), names)
        case _:
            return None
    start = source.start(node)
    if after:
        gap = re.compile(rb"(?:[\s)\\]|#.*)*").match(source.text, source.end(after))
        start = gap.end() if gap else start
    return Container(source, kind, path, label, start, source.end(node), [(m,) for m in members])


def _is_bare(source: Source, node: ast.AST) -> bool:
    """Whether it is a tuple without brackets of its own."""
    if not isinstance(node, ast.Tuple) or not node.elts:
        return False
    start, first = source.start(node), node.elts[0]
    opened = _uncommented(source.text[start : source.start(first)]).count(b"(")
    rest = _uncommented(source.text[source.end(first) : source.end(node)])
    return opened <= rest.partition(b",")[0].count(b")")
