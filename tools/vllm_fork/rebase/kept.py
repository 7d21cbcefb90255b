"""Resolutions that are kept in the patchset, so that other clones and the nightly replay them.

Each is a diff, since a fork does not commit upstream's files. It is replayed only for the conflict
that it was made for, and only if each hunk fits at exactly one place, in the same definition.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from vllm_fork import console, records
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset import diff
from vllm_fork.process import CommandFailed
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import name_of
from vllm_fork.rebase.stored_formats import KeptResolution, kept_suffix
from vllm_fork.series.stack import Index
from vllm_fork.text import decode, encode

FOLDER = "resolutions"


def render(
    repository: Repository, conflict_key: object, patch: str, made_on: str, before: str, after: str
) -> tuple[str, bytes]:
    """Return the name and content of the file that says how `before` was turned into `after`."""
    for context in (2**n for n in range(20)):
        options = "-p", f"-U{context}", "--binary", "--full-index", "--find-renames"
        changes = repository.run("diff-tree", *options, before, after)
        places = list(_places(repository, before, changes))
        if None not in places:
            break
    else:
        raise ForkError(f"The resolution of {patch} changes a submodule, and cannot be kept.")
    lines = decode(changes).split("\n")[:-1]
    kept = KeptResolution(1, patch, made_on, [place or "" for place in places], lines)
    name = f"{PurePosixPath(patch).stem[:60]}{kept_suffix(conflict_key)}"
    return name, records.encode(kept, indent=1) + b"\n"


def replay(index: Index, folder: Path, conflict_key: object, onto: str) -> str | None:
    """Apply this conflict's resolution to a tree. Return None if none fits."""
    for file in sorted(folder.glob(f"*{kept_suffix(conflict_key)}")):
        try:
            kept = records.read(file, KeptResolution, "It is not used.")
            changes = encode("".join(f"{line}\n" for line in kept.diff))
            if list(_places(index.repository, onto, changes)) == kept.places:
                return index.apply(onto, changes)
        except records.UnreadableRecord as error:
            console.warn(f"{error.cause} {error.remedy}")
        except diff.MalformedDiff as error:
            console.warn(f"{file} is damaged: {error.problem}. It is not used.")
        except CommandFailed:
            continue  # A file that it adds, deletes or replaces whole is not as it was.
    return None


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
