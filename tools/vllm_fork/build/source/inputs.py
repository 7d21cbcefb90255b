"""Which extensions a change reaches.

Every branch of CMake and of the preprocessor counts, since the official wheel was built for many
GPUs. A doubt costs a rebuild, and never leaves a stale binary in the wheel.
"""

import difflib
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from vllm_fork.build.source import cmake
from vllm_fork.build.source.cmake import Command
from vllm_fork.git import Repository
from vllm_fork.series.stack import Stack
from vllm_fork.text import decode

_INCLUDE = re.compile(r'#\s*include\s*[<"]([^>"\n]+)')
_NOT_PLAIN = re.compile(r"torch|ATen|c10|cuda|hip")
_PATH = re.compile(r"(?<![\w/}.-])csrc/[^\s;]+")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SOURCE = re.compile(r"csrc/\S+\.(c|cc|cpp|cu)")
_PER_SOURCE = ("set_gencode_flags_for_srcs", "set_source_files_properties")


@dataclass(frozen=True)
class Reach:
    """What a series makes stale."""

    extensions: list[str]
    plain: set[str]
    """The extensions that every device builds, and that use neither torch nor CUDA."""
    unplaced: list[str]
    """Changed files that may reach anything."""


def trace(applied: Stack, changed: list[str]) -> Reach:
    """Follow these changed files into the extensions, both before and after the series."""
    before, after = (_Tree(applied.repository, at) for at in (applied.pin.commit, applied.tip))
    extensions, unplaced = set[str](), []
    for path in changed:
        reached: set[str] | None
        if path in before.scripts and path in after.scripts:
            reached = _reached_by_script(before, after, path)
        elif path.startswith("csrc/") and path.endswith(".md"):
            continue
        else:
            reached = before.users_of([path]) | after.users_of([path]) or None
        if reached is None:
            unplaced.append(path)
        else:
            extensions |= reached
    return Reach(sorted(extensions), after.plain, unplaced)


def _reached_by_script(before: "_Tree", after: "_Tree", script: str) -> set[str] | None:
    old, new = ([c for c in tree.commands if c.script == script] for tree in (before, after))
    reached = set[str]()
    for kind, *at in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal":
            for tree, changed in ((before, old[at[0] : at[1]]), (after, new[at[2] : at[3]])):
                for command in changed:
                    if (targets := tree.targets_of(command)) is None:
                        return None
                    reached |= targets
    return reached


class _Tree:
    def __init__(self, repository: Repository, tree: str) -> None:
        self.scripts = cmake.read_scripts(repository, tree)
        self.commands = list(cmake.commands(self.scripts))
        entries = repository.entries(tree, "csrc")
        contents = repository.blobs(entry.id for entry in entries.values())
        self._includes = {
            path: _INCLUDE.findall(decode(content))
            for path, content in zip(entries, contents, strict=True)
        }
        self._variables = defaultdict[str, set[str]](set)
        self._inputs: dict[str, set[str]] = {}
        self._find_inputs()

    def users_of(self, paths: Iterable[str]) -> set[str]:
        wanted = set(paths)
        return {name for name, inputs in self._inputs.items() if inputs & wanted}

    def targets_of(self, command: Command) -> set[str] | None:
        """Return the extensions that a command bears on, or None if it may bear on any."""
        if command.name == "message":
            return set()
        if command.name.startswith("target_") and command.subject in self._inputs:
            return {command.subject}
        if command.name in _PER_SOURCE or self._lists_sources(command):
            return self.users_of(self._files_in(command)) or None
        return None

    @cached_property
    def plain(self) -> set[str]:
        names = set[str]()
        for command in (c for c in self.commands if c.script == cmake.TOP):
            if command.name == "return":  # What follows is for GPUs.
                break
            if command.name == cmake.DEFINITION and "CXX" in command.arguments:
                headers = (h for f in self._inputs[command.subject] for h in self._includes[f])
                if not any(map(_NOT_PLAIN.match, headers)):
                    names.add(command.subject)
        return names

    def _find_inputs(self) -> None:
        """A file belongs to the target that a command names, or else to the next to be defined."""
        pending = set[str]()
        for command in self.commands:
            files = self._files_in(command)
            if command.name in ("set", "add_library"):
                self._variables[command.subject] |= files
            elif command.name in ("list", "file") and len(command.arguments) > 1:
                self._variables[command.arguments[1]] |= files
            if command.name == cmake.DEFINITION:
                files, pending = files | pending, set()
            elif not (command.name.startswith("target_") and command.subject in self._inputs):
                pending |= files
                continue
            self._inputs.setdefault(command.subject, set()).update(self._with_headers(files))

    def _lists_sources(self, command: Command) -> bool:
        if command.name == "set":
            values = command.arguments[1:]
        elif command.name == "list" and command.subject == "APPEND":
            values = command.arguments[2:]
        else:
            return False
        return all(
            _SOURCE.fullmatch(value)
            or ((variable := _VARIABLE.fullmatch(value)) and self._variables[variable[1]])
            for value in values
        )

    def _files_in(self, command: Command) -> set[str]:
        text, files = " ".join(command.arguments), set[str]()
        for variable in _VARIABLE.findall(text):
            files |= self._variables[variable]
        if command.name == "target_link_libraries":
            for library in command.arguments:
                files |= self._variables[library]
        for path in _PATH.findall(text):
            if wildcard := re.search(r"[*?$]", path):
                # What it matches may be generated, from templates in the same folder.
                folder = posixpath.dirname(path[: wildcard.start()])
                files.update(file for file in self._includes if file.startswith(f"{folder}/"))
            elif path in self._includes:
                files.add(path)
        return files

    def _with_headers(self, files: set[str]) -> set[str]:
        reached, pending = set[str](), list(files)
        while pending:
            if (path := pending.pop()) not in reached:
                reached.add(path)
                for header in self._includes[path]:
                    pending += self._candidates(header, posixpath.dirname(path))
        return reached

    def _candidates(self, header: str, folder: str) -> Iterator[str]:
        """Beside the file, in `csrc`, or failing those in any folder that CMake may have added."""
        near = {posixpath.normpath(f"{place}/{header}") for place in (folder, "csrc")}
        if nearby := near & self._includes.keys():
            yield from nearby
        else:
            ending = "/" + re.sub(r"^(\.\.?/)+", "", header)
            yield from (path for path in self._includes if f"/{path}".endswith(ending))
