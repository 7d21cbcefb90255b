"""One resolution as it is stored: a diff that knows the definition of each of its hunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset import diff
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import name_of
from vllm_fork.series.stack import Index
from vllm_fork.text import decode, encode


@dataclass(frozen=True)
class Resolution:
    format: Literal[1, 2]
    """They differ only in how the file's name is made."""
    patch: str
    made_on: str
    places: list[str]
    """For each hunk, the classes and functions around it."""
    diff: list[str]
    """The lines of the resolved patch."""


def between(
    repository: Repository, patch: str, made_on: str, before: str, after: str
) -> Resolution:
    """Return the resolution that turns one tree into another, with the least context."""
    for context in (2**n for n in range(20)):
        options = "-p", f"-U{context}", "--binary", "--full-index", "--find-renames"
        changes = repository.run("diff-tree", *options, before, after)
        places = list(_places(repository, before, changes))
        if None not in places:
            lines = decode(changes).split("\n")[:-1]
            return Resolution(2, patch, made_on, [place or "" for place in places], lines)
    raise ForkError(f"The resolution of {patch} changes a submodule, and cannot be kept.")


def apply(index: Index, resolution: Resolution, onto: str) -> str | None:
    """Return the tree that a resolution makes of `onto`, or None if a hunk has no sure place."""
    changes = encode("".join(f"{line}\n" for line in resolution.diff))
    if list(_places(index.repository, onto, changes)) != resolution.places:
        return None
    return index.apply(onto, changes)


def _places(repository: Repository, tree: str, changes: bytes) -> Iterator[str | None]:
    """The definition in which each hunk fits, or None unless it fits exactly once."""
    for file in diff.parse(changes, diff.Dialect.PATCH):
        text = repository.read(tree, file.paths[0]) or b""
        whole = b"\n" + text.removesuffix(b"\n") + b"\n"
        for hunk in file.hunks:
            if not hunk.old_lines:
                yield ""
                continue
            expected = b"\n" + b"".join(line + b"\n" for line in hunk.old_lines)
            start = whole.find(expected)
            if start < 0 or start != whole.rfind(expected):
                yield None
                continue
            above = next(n for n, line in enumerate(hunk.lines) if line[:1] in (b"+", b"-"))
            line = whole.count(b"\n", 0, start) + max(above, 1)
            around = walking.definitions_at(text, line) if file.paths[0].endswith(".py") else []
            yield ".".join(str(name_of(node)) for node in around)
