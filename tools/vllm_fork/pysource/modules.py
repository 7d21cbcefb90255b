"""The Python modules of a git tree, and the names that each offers."""

import ast
import enum
import re
from collections.abc import Iterator

from vllm_fork.git import Repository
from vllm_fork.pysource.nodes import bound
from vllm_fork.pysource.parsing import parse


class Availability(enum.IntEnum):
    """When a name can be imported."""

    NOTHING = 0
    FOR_TYPING = 1
    AT_RUN_TIME = 2


class Modules:
    """The Python modules of one git tree."""

    def __init__(self, repository: Repository, tree: str) -> None:
        self.repository, self.tree = repository, tree

    def has_file(self, path: str) -> bool:
        return self.repository.find(f"{self.tree}:{path}") is not None

    def source(self, module: str) -> bytes | None:
        """Return a module's text: empty for a bare folder, and None if it is absent."""
        stem = module.replace(".", "/")
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if (text := self.repository.read(self.tree, path)) is not None:
                return text
        return b"" if self.has_file(f"{stem}/") else None

    def availability(
        self, module: str, name: str | None, seen: tuple[str, ...] = ()
    ) -> Availability:
        """Return when `from module import name` works, or with no name `import module`."""
        if (text := self.source(module)) is None or module in seen:
            return Availability.NOTHING
        if name is None:
            return Availability.AT_RUN_TIME
        word = re.escape(name.encode())
        # Most names are defined right there, and parsing is what a check spends its time on.
        if re.search(rb"(?m)^(?:(?:class|def|async def) %b[(:\[]|%b ?[:=] )" % (word, word), text):
            return Availability.AT_RUN_TIME
        if self.source(f"{module}.{name}") is not None:
            return Availability.AT_RUN_TIME
        best = Availability.NOTHING
        is_lazy = b"\ndef __getattr__(" in text
        if is_lazy and re.search(rb"""["']%b["']""" % word, text):
            return Availability.AT_RUN_TIME
        for statement, available in top_level(text):
            if name in (bound.partition(".")[0] for bound in bound(statement)):
                best = max(best, Availability.AT_RUN_TIME if is_lazy else available)
            elif isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
                is_package = self.has_file(f"{module.replace('.', '/')}/__init__.py")
                origin = absolute(statement, module if is_package else module.rpartition(".")[0])
                best = max(best, min(available, self.availability(origin, name, (*seen, module))))
        return best


def top_level(text: bytes) -> Iterator[tuple[ast.stmt, Availability]]:
    """Yield each statement of a module's own scope, with when it runs."""

    def walk(
        block: list[ast.stmt], available: Availability
    ) -> Iterator[tuple[ast.stmt, Availability]]:
        for statement in block:
            if isinstance(statement, ast.If):
                yield from walk(
                    statement.body,
                    Availability.FOR_TYPING if is_for_typing(statement) else available,
                )
                yield from walk(statement.orelse, available)
            elif isinstance(statement, ast.Try):
                handled = [each for handler in statement.handlers for each in handler.body]
                yield from walk([*statement.body, *handled, *statement.orelse], available)
            else:
                yield statement, available

    module = parse(text)
    return walk(module.body if module else [], Availability.AT_RUN_TIME)


def is_for_typing(node: ast.AST) -> bool:
    """Return whether a node is an `if TYPE_CHECKING`."""
    return isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")


def absolute(statement: ast.ImportFrom, package: str) -> str:
    """Return the full name of the module that a statement in `package` imports from."""
    parts = package.split(".")
    above = parts[: len(parts) - statement.level + 1] if statement.level else []
    return ".".join(filter(None, [*above, statement.module]))


def name_of_file(path: str) -> str:
    """Return the dotted name of the module at a path."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def definers(repository: Repository, tree: str, name: str, nested: bool = True) -> list[str]:
    """Return the Python files that seem to define a name."""
    indent = "[ \t]*" if nested else ""
    pattern = f"^{indent}((async +)?def|class) +{name}\\b|^{name} *(:|=[^=])"
    output, _ = repository.query("grep", "-l", "-z", "-I", "-E", "-e", pattern, tree)
    paths = (hit.partition(b":")[2] for hit in output.split(b"\0"))
    return [path.decode(errors="surrogateescape") for path in paths if path.endswith(b".py")]
