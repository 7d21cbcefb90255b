"""The Python modules of a git tree, and the names that each offers."""

import ast
import enum
import re
from collections.abc import Iterator

from vllm_fork.git import Repository
from vllm_fork.pysource.nodes import bound
from vllm_fork.pysource.parsing import parse


class Offer(enum.IntEnum):
    NOTHING = 0
    FOR_TYPING = 1
    AT_RUN_TIME = 2


class Modules:
    def __init__(self, repository: Repository, tree: str) -> None:
        self.repository, self.tree = repository, tree

    def has_file(self, path: str) -> bool:
        return self.repository.find(f"{self.tree}:{path}") is not None

    def source(self, module: str) -> bytes | None:
        """Empty for a folder that has no `__init__.py`, and None if there is no such module."""
        stem = module.replace(".", "/")
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if (text := self.repository.read(self.tree, path)) is not None:
                return text
        return b"" if self.has_file(f"{stem}/") else None

    def offer(self, module: str, name: str | None, seen: tuple[str, ...] = ()) -> Offer:
        """How `from module import name` would fare, or `import module` if there is no name."""
        if (text := self.source(module)) is None or module in seen:
            return Offer.NOTHING
        if name is None:
            return Offer.AT_RUN_TIME
        word = re.escape(name.encode())
        # Most names are defined right there, and parsing is what a check spends its time on.
        if re.search(rb"(?m)^(?:(?:class|def|async def) %b[(:\[]|%b ?[:=] )" % (word, word), text):
            return Offer.AT_RUN_TIME
        if self.source(f"{module}.{name}") is not None:
            return Offer.AT_RUN_TIME
        best = Offer.NOTHING
        is_lazy = b"\ndef __getattr__(" in text
        if is_lazy and re.search(rb"""["']%b["']""" % word, text):
            return Offer.AT_RUN_TIME
        for statement, offer in top_level(text):
            if name in (bound.partition(".")[0] for bound in bound(statement)):
                best = max(best, Offer.AT_RUN_TIME if is_lazy else offer)
            elif isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
                is_package = self.has_file(f"{module.replace('.', '/')}/__init__.py")
                origin = absolute(statement, module if is_package else module.rpartition(".")[0])
                best = max(best, min(offer, self.offer(origin, name, (*seen, module))))
        return best


def top_level(text: bytes) -> Iterator[tuple[ast.stmt, Offer]]:
    def walk(block: list[ast.stmt], offer: Offer) -> Iterator[tuple[ast.stmt, Offer]]:
        for statement in block:
            if isinstance(statement, ast.If):
                yield from walk(
                    statement.body, Offer.FOR_TYPING if is_for_typing(statement) else offer
                )
                yield from walk(statement.orelse, offer)
            elif isinstance(statement, ast.Try):
                handled = [each for handler in statement.handlers for each in handler.body]
                yield from walk([*statement.body, *handled, *statement.orelse], offer)
            else:
                yield statement, offer

    module = parse(text)
    return walk(module.body if module else [], Offer.AT_RUN_TIME)


def is_for_typing(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")


def absolute(statement: ast.ImportFrom, package: str) -> str:
    parts = package.split(".")
    above = parts[: len(parts) - statement.level + 1] if statement.level else []
    return ".".join(filter(None, [*above, statement.module]))


def name_of_file(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def definers(repository: Repository, tree: str, name: str, nested: bool = True) -> list[str]:
    """The Python files that seem to define a name."""
    indent = "[ \t]*" if nested else ""
    pattern = f"^{indent}((async +)?def|class) +{name}\\b|^{name} *(:|=[^=])"
    output, _ = repository.ask("grep", "-l", "-z", "-I", "-E", "-e", pattern, tree)
    paths = (hit.partition(b":")[2] for hit in output.split(b"\0"))
    return [path.decode(errors="surrogateescape") for path in paths if path.endswith(b".py")]
