"""Find the files that someone else's diff means, whatever folders its paths start with."""

import posixpath
import re
from dataclasses import dataclass

from vllm_fork.errors import ForkError
from vllm_fork.filetree import is_inside_tree
from vllm_fork.intake import hunks
from vllm_fork.intake.tree import Tree
from vllm_fork.patchset.diff import NO_FILE, FileDiff
from vllm_fork.patchset.patch import Patch
from vllm_fork.series.stack import DoesNotApply

_BACKUP = re.compile(r"(\.(orig|bak|old|new|patched)|~)$")
# How `diff -N` dates an absent file, in any time zone. Nix's files are one second younger.
_EPOCH = re.compile(r"\t((1970-01-01|1969-12-31) [\d:]{5}:00(\.0+)?( |$)|Thu Jan +1 .*:00 1970)")


class NoSuchFile(DoesNotApply):
    def __init__(self, patch: Patch, candidates: list[str]) -> None:
        super().__init__(f"{patch.name} changes {candidates[0]}, which is not in the source.")
        self.candidates = candidates


@dataclass(frozen=True)
class LocatedFile:
    """One file of a diff, with its paths from the top of the repository."""

    diff: FileDiff
    old_path: str
    new_path: str
    is_new: bool

    @property
    def is_deleted(self) -> bool:
        if self.diff.is_git:
            return any(line.startswith(b"deleted file") for line in self.diff.headers)
        name = self.diff.names[1]
        is_emptied = [hunk.header.endswith(" +0,0 @@") for hunk in self.diff.hunks] == [True]
        return name.partition("\t")[0] == NO_FILE or (is_emptied and bool(_EPOCH.search(name)))


@dataclass(frozen=True)
class _Reading:
    """One way to read a name: take `prefix` off, and put `folder` in front of the `rest`."""

    prefix: str
    folder: str
    rest: str

    @property
    def path(self) -> str:
        return self.folder + self.rest


def locate(patch: Patch, tree: Tree, must_exist: bool = True) -> list[LocatedFile]:
    """Return the patch's files. Those that exist show how to read the names of the new ones.

    Without `must_exist`, a file that cannot be found gets its likeliest path.
    """
    existing: dict[int, str] = {}
    folders: dict[str, str] = {}
    for number, file in enumerate(patch.files):
        if _is_new(file, tree):
            continue
        if reading := _find_existing(patch, file, tree, must_exist):
            existing[number] = reading.path
            for name in _names(file):
                if f"/{name}".endswith(f"/{reading.rest}"):
                    prefix = name.removesuffix(reading.rest)
                    folders[prefix] = reading.folder or folders.get(prefix, "")
    located = []
    for number, file in enumerate(patch.files):
        if number in existing and not file.is_renamed:
            path = existing[number]
        elif reading := _find_new(file, tree, folders):
            path = reading.path
        elif must_exist:
            raise _outside(patch, file)
        else:
            path = file.paths[-1]
        located.append(LocatedFile(file, existing.get(number, path), path, number not in existing))
    return located


def likeliest_paths(patch: Patch, tree: Tree) -> list[str]:
    """Return the path that each file most likely has in the repository, even if it is not there."""
    return [file.old_path for file in locate(patch, tree, must_exist=False)]


def _names(file: FileDiff) -> list[str]:
    """Return the names by which a file may exist already, the new side's first."""
    if file.is_renamed:
        return [f"b/{file.paths[0]}"]
    names = [name if file.is_git else name.partition("\t")[0].rstrip() for name in file.names]
    return [re.sub(r"(?<![^/])\./", "", name) for name in reversed(names) if name != NO_FILE]


def _readings(names: list[str], is_git: bool, tree: Tree) -> list[_Reading]:
    """Return the ways to read a file's names, likeliest first."""
    package = posixpath.basename(tree.package)
    readings = []
    for name in dict.fromkeys([*names, *(_BACKUP.sub("", name) for name in names)]):
        parts = name.split("/")
        if tree.is_origin:
            return [_Reading(f"{parts[0]}/", "", "/".join(parts[1:]))]
        for start in _starts(parts, names, is_git, tree):
            prefix, rest = "".join(f"{part}/" for part in parts[:start]), "/".join(parts[start:])
            if not is_inside_tree(rest):
                continue
            is_at_package = rest.startswith(package) or parts[start - 1].startswith(package)
            if start > 1 and ".." in parts and not is_at_package:
                continue
            readings.append(_Reading(prefix, "", rest))
            if parts[start] != package:
                readings += [_Reading(prefix, f"{folder}/", rest) for folder in tree.folders]
    return list(dict.fromkeys(readings))


def _starts(parts: list[str], names: list[str], is_git: bool, tree: Tree) -> list[int]:
    """Return how many folders may be in front: only those that are plainly no part of the path."""
    package = posixpath.basename(tree.package)
    tops = {name.partition("/")[0] for name in names}
    side = int(len(parts) > 1 and (len(parts[0]) == 1 or len(tops) > 1))
    folders = list(enumerate(parts[:-1]))[side:]
    installed = [index + 1 for index, part in folders if part.endswith("-packages")]
    named = [index for index, part in folders if part.startswith(package)]
    named += [index + 1 for index in named]
    if not is_git:
        return [*installed, side, 0, *named, 1]
    # Git writes more in front only in a repository that holds more, and with `diff --no-index`.
    shared = posixpath.commonprefix([name.split("/")[::-1] for name in names])
    copies = max(side, len(parts) - len(shared))
    if tree.has_here_or_in_package(parts[side]) and parts[side : side + 2] != [package] * 2:
        return [side, copies]
    return [side, *installed, *named, copies]


def _is_new(file: FileDiff, tree: Tree) -> bool:
    if file.is_git or file.is_added:
        return file.is_added
    if [hunk.header.startswith("@@ -0,0 ") for hunk in file.hunks] != [True]:
        return False
    contents = [tree.read(reading.path) for reading in _readings(_names(file), False, tree)]
    if _EPOCH.search(file.names[0]):
        return b"" not in contents
    return all(content is None for content in contents)


def _find_existing(patch: Patch, file: FileDiff, tree: Tree, must_exist: bool) -> _Reading | None:
    readings = _readings(_names(file), file.is_git, tree)
    present: dict[str, _Reading] = {}
    for reading in readings:
        if tree.read(reading.path) is not None:
            present.setdefault(reading.path, reading)
    if must_exist and not readings:
        raise _outside(patch, file)
    if must_exist and not present:
        raise NoSuchFile(patch, [reading.path for reading in readings])
    paths = list(present)
    if len(paths) > 1:
        matching = [path for path in paths if _has_context(tree.read(path) or b"", file)]
        if must_exist and len(matching) > 1 and not file.is_git:
            raise ForkError(
                f"{patch.name} could be meant for {' or '.join(matching)}.",
                "Write its path from the top of the repository.",
            )
        paths = matching or paths
    return present[paths[0]] if paths else None


def _has_context(content: bytes, file: FileDiff) -> bool:
    lines = hunks.Lines(content)
    expected = map(hunks.old_side, hunks.with_line_ends_of(content, file.hunks))
    return all(lines.find(run) for run in expected if run)


def _find_new(file: FileDiff, tree: Tree, folders: dict[str, str]) -> _Reading | None:
    """Put a file where the patch's others are, or else where the most of its folders exist."""
    names = [f"b/{file.paths[1]}"] if file.is_renamed else _names(file)
    name, package = names[0], posixpath.basename(tree.package)
    for prefix in sorted(folders, key=len, reverse=True):
        rest = name.removeprefix(prefix)
        if name.startswith(prefix) and is_inside_tree(rest):
            return _Reading(prefix, "" if rest.startswith(f"{package}/") else folders[prefix], rest)
    readings = _readings(names, file.is_git, tree)
    if name.startswith("/") or ".." in name.split("/"):
        if f"/{package}" not in name:
            return None
        readings = [reading for reading in readings if reading.path.startswith(f"{tree.package}/")]

    def score(reading: _Reading) -> tuple[int, bool]:
        depth = tree.count_folders(reading.path) - bool(reading.folder)
        return depth, reading.prefix.endswith("-packages/")

    return max(readings, key=score, default=None)


def _outside(patch: Patch, file: FileDiff) -> ForkError:
    return ForkError(f"{patch.name}: the path {file.paths[-1]} reaches outside the source tree.")
