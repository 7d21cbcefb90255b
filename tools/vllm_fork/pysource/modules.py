"""The Python modules of a git tree, and the names that each offers."""

import ast
import enum
import re
from collections.abc import Iterable, Iterator, Mapping

from vllm_fork.git import Repository
from vllm_fork.pysource import sources
from vllm_fork.pysource.nodes import bound, dotted
from vllm_fork.pysource.parsing import parse
from vllm_fork.text import encode


class Availability(enum.IntEnum):
    """When a name can be imported."""

    NOTHING = 0
    FOR_TYPING = 1
    AT_RUN_TIME = 2


class Modules:
    """The Python modules of one git tree, and of any files that are installed beside it."""

    def __init__(
        self, repository: Repository, tree: str, beside: Mapping[str, bytes] | None = None
    ) -> None:
        self.repository, self.tree, self.beside = repository, tree, beside or {}
        self._found: dict[str, tuple[str | None, bytes | None]] = {}

    def has_file(self, path: str) -> bool:
        return self.repository.find(f"{self.tree}:{path}") is not None

    def source(self, module: str) -> bytes | None:
        """Return a module's text: empty for a bare folder, and None if it is absent."""
        return self._find(module)[1]

    def path(self, module: str) -> str | None:
        """Return the path of a module's file, if it has one."""
        return self._find(module)[0]

    def _find(self, module: str) -> tuple[str | None, bytes | None]:
        if module not in self._found:
            stem = module.replace(".", "/")
            for path in (f"{stem}/__init__.py", f"{stem}.py"):
                text = self.repository.read(self.tree, path)
                if (text := self.beside.get(path, text)) is not None:
                    self._found[module] = path, text
                    break
            else:
                self._found[module] = None, b"" if self.has_file(f"{stem}/") else None
        return self._found[module]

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
    module = parse(text)
    return own_scope(module.body if module else [])


def own_scope(
    block: list[ast.stmt], available: Availability = Availability.AT_RUN_TIME
) -> Iterator[tuple[ast.stmt, Availability]]:
    """Yield the statements of a block, with those under an `if` or a `try` in its place."""
    for statement in block:
        if isinstance(statement, ast.If):
            inner = Availability.FOR_TYPING if is_for_typing(statement) else available
            yield from own_scope(statement.body, inner)
            yield from own_scope(statement.orelse, available)
        elif isinstance(statement, ast.Try):
            handled = [inner for handler in statement.handlers for inner in handler.body]
            yield from own_scope([*statement.body, *handled, *statement.orelse], available)
        else:
            yield statement, available


def is_for_typing(node: ast.AST) -> bool:
    """Return whether a node is an `if TYPE_CHECKING`."""
    return isinstance(node, ast.If) and dotted(node.test)[-1:] == ("TYPE_CHECKING",)


def absolute(statement: ast.ImportFrom, package: str) -> str:
    """Return the full name of the module that a statement in `package` imports from."""
    parts = package.split(".")
    above = parts[: len(parts) - statement.level + 1] if statement.level else []
    return ".".join(filter(None, [*above, statement.module]))


def name_of_file(path: str) -> str:
    """Return the dotted name of the module at a path."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def package_of(path: str) -> str:
    """Return the dotted name of the package from which a file's relative imports start."""
    return path.rpartition("/")[0].replace("/", ".")


def definers(repository: Repository, tree: str, name: str, under: str) -> list[str]:
    """Return the Python files in a folder that seem to define a name at their top level."""
    word = re.escape(encode(name))
    pattern = re.compile(rb"\n(?:(?:async +def|def|class) +%b\b|%b *(?::|=[^=]))" % (word, word))
    texts = sources.read_all(repository, tree, under)
    paths = mentioners(repository, tree, [name], under)
    return [path for path in paths if pattern.search(b"\n" + texts[path])]


def mentioners(repository: Repository, tree: str, words: Iterable[str], under: str) -> list[str]:
    """Return the Python files in a folder that have any of the words in their text."""
    texts, paths = sources.read_all(repository, tree, under), set[str]()
    for word in map(encode, words):
        # `re` finds a leading literal far faster than a leading `\b`.
        whole = re.compile(rb"%b\b(?<!\w%b)" % ((re.escape(word),) * 2))
        paths.update(path for path, text in texts.items() if word in text and whole.search(text))
    return [path for path in texts if path in paths and path.endswith(".py")]


def top_folder(path: str | None) -> str:
    """Return the folder of the top-level package that a file is in."""
    return path.partition("/")[0] if path and "/" in path else "."
