"""Read upstream's CMake scripts as a list of commands, without running them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from vllm_fork.git import Repository
from vllm_fork.text import decode

TOP = "CMakeLists.txt"
DEFINITION = "define_extension_target"

_TOKEN = re.compile(
    r"""\#?\[(=*)\[.*?\]\1\] | \#[^\n]* | "(?:\\.|[^"\\])*" | [()] | (?:\\.|[^\s()#"\\])+""",
    re.VERBOSE | re.DOTALL,
)
_ROOT = re.compile(r"\$\{(?:CMAKE_CURRENT_(?:SOURCE|LIST)|CMAKE_SOURCE|PROJECT_SOURCE)_DIR\}/")


@dataclass(frozen=True)
class Command:
    """One call. Its arguments have no quotes, and paths in them start at the top of the tree."""

    script: str
    name: str
    arguments: tuple[str, ...]
    span: tuple[int, int] = field(compare=False)

    @property
    def subject(self) -> str:
        """The first argument: the target, variable or file that most commands are about."""
        return self.arguments[0] if self.arguments else ""


def read_scripts(repository: Repository, tree: str) -> dict[str, str]:
    """Return the text of each CMake script in a tree, by its path."""
    entries = repository.entries(tree, TOP, "cmake")
    paths = [path for path in entries if path == TOP or path.endswith(".cmake")]
    contents = repository.blobs(entries[path].id for path in paths)
    return dict(zip(paths, map(decode, contents), strict=True))


def commands(scripts: Mapping[str, str], script: str = TOP) -> Iterator[Command]:
    """Yield the commands of every branch in order, with those of an included script in place."""
    others = {path: text for path, text in scripts.items() if path != script}
    for command in _parse(script, scripts.get(script, "")):
        yield command
        if command.name == "include":
            yield from commands(others, command.subject)


def trim(scripts: Mapping[str, str], extensions: list[str]) -> dict[str, str]:
    """Return the scripts without the parts that would only stand in the way of these extensions.

    Those are the external projects that they do not use, each of which CMake would fetch,
    and demands for a newer compiler that come after the last of them.
    """
    parsed = list(commands(scripts))
    users = {c.script for c in parsed if not set(extensions).isdisjoint(c.arguments)}
    text, upcoming, is_past_all = scripts[TOP], None, True
    for command in reversed(parsed):
        if command.name == DEFINITION and command.subject in extensions:
            is_past_all = False
        if command.script != TOP:
            continue
        before, after = text[: command.span[0]], text[command.span[1] :]
        if command.name == DEFINITION:
            upcoming = command.subject
        elif _is_external_project(command):
            if command.subject not in users and upcoming not in extensions:
                text = before + after
        elif is_past_all and _demands_a_compiler(command, after):
            text = f"{before}if(FALSE){after}"
    trimmed = {**scripts, TOP: text}
    return {command.script: trimmed[command.script] for command in commands(trimmed)}


def _is_external_project(command: Command) -> bool:
    return command.name == "include" and command.subject.startswith("cmake/external_projects/")


def _demands_a_compiler(command: Command, rest: str) -> bool:
    return (
        command.name == "if"
        and "CMAKE_CXX_COMPILER_VERSION" in command.arguments
        and bool(re.match(r"\s*message\s*\(\s*FATAL_ERROR", rest))
    )


def _parse(script: str, text: str) -> Iterator[Command]:
    depth, start, name, arguments = 0, 0, "", list[str]()
    for token in _TOKEN.finditer(text):
        word = token[0]
        if word.startswith("#"):
            continue
        if word in ("(", ")"):
            depth += 1 if word == "(" else -1
            if not depth:
                yield Command(script, name, tuple(arguments), (start, token.end()))
        elif depth:
            arguments.append(_ROOT.sub("", word.strip('"')))
        else:
            start, name, arguments = token.start(), word.lower(), []
