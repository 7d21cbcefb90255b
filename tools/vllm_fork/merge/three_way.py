"""Git's three-way merges, of trees and of texts, without a checkout."""

import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from vllm_fork import git
from vllm_fork.git import Entry, Repository
from vllm_fork.merge.syntax.source import Keep
from vllm_fork.patchset.patch import Description
from vllm_fork.series import stack
from vllm_fork.text import decode

UPSTREAM, PATCH = "upstream", "the patch"
_KEEP = {None: (), "both": ("--union",), "the patch": ("--theirs",), "all three": ("--zdiff3",)}
_BASE_LABEL = re.compile(rb"(?m)^(\|{7,}) [0-9a-f]{4,}")
_SCRATCH = Description(git.NAME, git.EMAIL, git.DATE, "Scratch", "")


@dataclass
class UnmergedPath:
    """A path that git could not merge."""

    path: str
    base: Entry | None = None
    upstream: Entry | None = None
    ours: Entry | None = None
    messages: list[str] = field(default_factory=list)
    marked: bytes | None = None
    """The file with conflict markers, where both sides changed its text."""

    @property
    def stages(self) -> tuple[Entry | None, Entry | None, Entry | None]:
        return self.base, self.upstream, self.ours

    @property
    def regions(self) -> list[bytes]:
        """The text between each pair of markers, with the markers."""
        return re.findall(rb"(?ms)^<{7,} .*?^>{7,} ", self.marked or b"")


def commit_on(repository: Repository, tree: str, parent: str | None) -> str:
    """Write a scratch commit of `tree`, and return its id."""
    return stack.commit(repository, tree, parent, _SCRATCH)


def merge_trees(
    repository: Repository, base: str, onto: str, ours: str, *, show_base: bool = False
) -> tuple[str, list[UnmergedPath]]:
    """Merge the commit `ours`, whose parent is `base`, onto a tree.

    Return the new tree and the paths that git could not merge. Markers that show the base are
    for people: they take in more lines than the conflict has.
    """
    # Git 2.39 cannot be told the merge base, so the other side is made a child of it too.
    theirs = commit_on(repository, onto, base)
    style = f"merge.conflictStyle={'zdiff3' if show_base else 'merge'}"
    output, clean = repository.query("-c", style, "merge-tree", "--write-tree", "-z", theirs, ours)
    fields = iter(decode(output).split("\0"))
    tree = next(fields)
    if clean:
        return tree, []
    unmerged_paths: dict[str, UnmergedPath] = {}
    for record in iter(fields.__next__, ""):
        facts, _, path = record.partition("\t")
        mode, object_id, stage = facts.split()
        side = ("base", "upstream", "ours")[int(stage) - 1]
        setattr(unmerged_paths.setdefault(path, UnmergedPath(path)), side, Entry(mode, object_id))
    unstaged = []
    for count in filter(None, fields):
        paths = [next(fields) for _ in range(int(count))]
        kind, message = next(fields), next(fields).strip()
        if kind.startswith("CONFLICT"):
            message = message.replace(theirs, UPSTREAM).replace(ours, PATCH)
            for path in paths:
                if path in unmerged_paths:
                    unmerged_paths[path].messages.append(message)
            unstaged.append(UnmergedPath(paths[0], messages=[message]))
    for unmerged in unmerged_paths.values():
        text = repository.read(tree, unmerged.path) or b""
        if b"<<< " + theirs.encode() in text:
            text = text.replace(theirs.encode(), UPSTREAM.encode())
            text = text.replace(ours.encode(), PATCH.encode())
            unmerged.marked = _BASE_LABEL.sub(rb"\1 base", text) if show_base else text
    return tree, list(unmerged_paths.values()) or unstaged


def merge_lines(
    repository: Repository, base: bytes, upstream: bytes, ours: bytes, keep: Keep | None = None
) -> tuple[bytes, bool]:
    """Merge three texts. Return the result, and whether it is free of markers."""
    with tempfile.TemporaryDirectory(prefix="vllm-fork-") as folder:
        files = [Path(folder, name) for name in "123"]
        for file, text in zip(files, (upstream, base, ours), strict=True):
            file.write_bytes(text)
        labels = ("-L", UPSTREAM, "-L", "base", "-L", PATCH)
        return repository.query("merge-file", "--stdout", *_KEEP[keep], *labels, *map(str, files))
