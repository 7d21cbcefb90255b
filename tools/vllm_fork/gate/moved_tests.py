"""Where upstream's tests of one release are in another.

A file is followed where git sees a rename. A test is followed to the one place that has gained a
test of its name with mostly the same code.
"""

import ast
import difflib
import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property

from vllm_fork.git import FILE, Entry, Repository
from vllm_fork.pysource.nodes import Definition, Name, bound
from vllm_fork.pysource.parsing import parse

Matcher = Callable[[str, Collection[str]], list[str]]
"""Returns those of some test files that an entry names."""

_TEST_FILE = re.compile(r"tests/([\w./-]*/)?test_[\w.-]*\.py")
_HEADING = re.compile(rb"(?m)^([ \t]*)(?:async +)?(?:def|class) +(\w+)")
_SIMILAR = 0.5  # As for git's renames.


class MovedTests:
    """The test files of two commits, and how those of the old one lead to those of the new."""

    def __init__(self, repository: Repository, old: str, new: str) -> None:
        self._repository = repository
        self._commits = old, new
        self.old_files = self._test_files(old)
        self.new_files = self._test_files(new)

    def follow_id(self, test_id: str) -> list[str]:
        """Return the new id of `file::Class::test[case]`, or nothing if that test is gone."""
        plain_id, bracket, case = test_id.partition("[")
        path, *parts = plain_id.split("::")
        if path in self.old_files and path in self.new_files and self._has_every_test(path, path):
            return [test_id]
        old_tests = self._old_tests(path)
        name = tuple(parts)
        while name and name not in old_tests:  # It is inherited or generated, or a patch adds it.
            name = name[:-1]
        rest = "".join(f"::{part}" for part in parts[len(name) :]) + bracket + case
        new_path = self._new_path(path)
        if new_path and (not name or self._still_has(new_path, name)):
            return ["::".join([new_path, *name]) + rest]
        if name and (home := self._home(name, old_tests[name])):
            return [home + rest]
        return []

    def follow_files(self, entry: str, matching: Matcher, *, allow_ids: bool) -> list[str]:
        """Return the entries that name what a file, folder or pattern named.

        With `allow_ids`, tests that have joined another file are named without the rest of it.
        """
        old_paths = matching(entry, self.old_files)
        entries = [entry] if matching(entry, self.new_files) else []
        for path in old_paths:
            if new_path := self._new_path(path):
                if not any(matching(known, [new_path]) for known in entries):
                    entries.append(self._moved_entry(entry, path, new_path, matching))
                continue
            for home in self.departures(path):
                new_path = home.partition("::")[0]
                if not any(matching(known, [new_path]) for known in entries):
                    entries.append(home if allow_ids else new_path)
        return entries

    def departures(self, path: str) -> list[str]:
        """Return the new ids of the tests that have left an old file for another."""
        new_path = self._new_path(path)
        if new_path and not self._may_have_lost_a_test_to_another_file(path, new_path):
            return []
        homes = [
            self._home(name, node)
            for name, node in self._old_tests(path).items()
            if len(name) == 1
            and name[0].startswith(("test", "Test"))
            and not (new_path and self._still_has(new_path, name))
        ]
        return [home for home in homes if home and home.partition("::")[0] != new_path]

    def _moved_entry(self, entry: str, path: str, new_path: str, matching: Matcher) -> str:
        """Return the folder or pattern moved as one of its files was, or else that file.

        The moved entry must not take in a file that was there before, under another entry's name.
        """
        old_parts, new_parts = path.split("/"), new_path.split("/")
        while min(len(old_parts), len(new_parts)) > 1 and old_parts[-1] == new_parts[-1]:
            del old_parts[-1], new_parts[-1]
        old_start, new_start = "/".join(old_parts), "/".join(new_parts)
        if not f"{entry}/".startswith(f"{old_start}/"):
            return new_path
        moved = new_start + entry.removeprefix(old_start)
        covered = matching(moved, self.new_files)
        origins = [origin for origin in map(self._old_path, covered) if origin]
        if new_path in covered and matching(entry, origins) == origins:
            return moved
        return new_path

    def _has_every_test(self, path: str, new_path: str) -> bool:
        """Whether each test's first line is still there. It saves parsing most files."""
        old, new = self.old_files[path], self.new_files[new_path]
        if old == new:
            return True
        return _headings(self._text(old)) <= _headings(self._text(new))

    def _may_have_lost_a_test_to_another_file(self, path: str, new_path: str) -> bool:
        """Most tests that a file loses are deleted or renamed, which takes no parsing to see."""
        old, new = self.old_files[path], self.new_files[new_path]
        lost = _headings(self._text(old)) - _headings(self._text(new)) if old != new else ()
        return any(
            name in text and other != new_path
            for name in {name for heading in lost for name in heading}
            for other, text in self._changed_texts.items()
        )

    def _still_has(self, new_path: str, name: Name) -> bool:
        text = self._text(self.new_files[new_path])
        module = parse(text)
        if module is None:
            return name[-1].encode() in text
        tests = dict(_definitions(module))
        if name in tests:
            return True
        if name[:1] not in tests:  # It may be imported, or assigned.
            is_named = name[0].encode() in text
            return is_named and any(name[0] in bound(statement) for statement in module.body)
        owner = tests.get(name[:-1])
        is_subclass = isinstance(owner, ast.ClassDef) and bool(owner.bases)
        return is_subclass and any(other[-1] == name[-1] for other in tests)

    def _home(self, name: Name, old_node: ast.AST) -> str | None:
        """Return the id of the one new test that has this one's name and most of its code."""
        old_lines, homes = _code(old_node), []
        for path, text in self._changed_texts.items():
            if name[-1].encode() not in text:
                continue
            earlier = self._old_tests(self._old_path(path))
            for new_name, node in _definitions(parse(text)):
                if new_name[-1] == name[-1] and new_name not in earlier:
                    comparison = difflib.SequenceMatcher(None, old_lines, _code(node))
                    if comparison.ratio() >= _SIMILAR:
                        homes.append("::".join([path, *new_name]))
        return homes[0] if len(homes) == 1 else None

    def _new_path(self, path: str) -> str | None:
        return path if path in self.new_files else self._renames.get(path)

    def _old_path(self, new_path: str) -> str | None:
        if new_path in self.old_files:
            return new_path
        return next((old for old, new in self._renames.items() if new == new_path), None)

    def _old_tests(self, path: str | None) -> dict[Name, ast.AST]:
        if path is None or path not in self.old_files:
            return {}
        return dict(_definitions(parse(self._text(self.old_files[path]))))

    def _text(self, blob: str) -> bytes:
        return self._repository.content(Entry(FILE, blob))

    def _test_files(self, commit: str) -> dict[str, str]:
        entries = self._repository.entries(commit, "tests")
        return {path: entry.id for path, entry in entries.items() if _TEST_FILE.fullmatch(path)}

    @cached_property
    def _renames(self) -> dict[str, str]:
        options = "-r", "-z", "-M", "-l0", "--name-status", "--diff-filter=R"
        output = self._repository.text("diff-tree", *options, *self._commits, "--", "tests")
        fields = output.split("\0")[:-1]
        pairs = zip(fields[1::3], fields[2::3], strict=True)
        return {old: new for old, new in pairs if old in self.old_files and new in self.new_files}

    @cached_property
    def _changed_texts(self) -> dict[str, bytes]:
        blobs = {
            path: blob for path, blob in self.new_files.items() if self.old_files.get(path) != blob
        }
        return dict(zip(blobs, self._repository.blobs(blobs.values()), strict=True))


def _definitions(parent: ast.AST | None, prefix: Name = ()) -> Iterator[tuple[Name, ast.AST]]:
    """Yield the classes and functions that pytest can collect, those under an `if` included."""
    for node in ast.iter_child_nodes(parent) if parent else ():
        if isinstance(node, Definition):
            yield (*prefix, node.name), node
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node, (*prefix, node.name))
        elif isinstance(node, ast.If | ast.Try | ast.With):
            yield from _definitions(node, prefix)


def _headings(text: bytes) -> set[tuple[bytes, ...]]:
    """Return each test's name after the names around it, as far as indentation shows them."""
    around: list[tuple[int, bytes]] = []
    headings = set()
    for indent, name in _HEADING.findall(text):
        around = [outer for outer in around if outer[0] < len(indent)] + [(len(indent), name)]
        if name.lower().startswith(b"test"):
            headings.add(tuple(part for _, part in around))
    return headings


def _code(definition: ast.AST) -> list[str]:
    """Return the lines of a body, without comments, layout or indentation."""
    assert isinstance(definition, Definition)
    lines = "\n".join(map(ast.unparse, definition.body)).splitlines()
    return [line.strip() for line in lines]
