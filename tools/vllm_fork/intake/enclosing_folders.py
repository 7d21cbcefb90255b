"""Take folders such as `site-packages/` or `old/` off the paths in a git diff.

Git writes them when the repository holds more than the project, and with `diff --no-index`.
"""

import posixpath
from dataclasses import replace

from vllm_fork.intake.tree import Tree
from vllm_fork.patchset.diff import NO_FILE, FileDiff


def remove(files: list[FileDiff], tree: Tree) -> list[FileDiff]:
    """Return the files with paths that start in the repository or in its package.

    The files that exist show which folders to take off, and new files follow them.
    """
    stands_for: dict[str, str] = {}
    for file in files:
        if file.is_git and not file.is_added:
            for path in file.paths[:1] if file.is_renamed else file.paths:
                prefix = _prefix_of_existing(path, file, tree)
                if prefix and not tree.has(path.removeprefix(prefix)):
                    stands_for[prefix] = f"{tree.package}/"
                elif prefix is not None:
                    stands_for.setdefault(prefix, "")

    def shorten(path: str) -> str:
        if fitting := [prefix for prefix in stands_for if path.startswith(prefix)]:
            prefix = max(fitting, key=len)
            return stands_for[prefix] + path.removeprefix(prefix)
        return path.removeprefix(_prefix_of_new(path, tree))

    return [_with_paths(file, list(map(shorten, file.paths))) for file in files]


def _prefix_of_existing(path: str, file: FileDiff, tree: Tree) -> str | None:
    prefixes = _possible_prefixes(path, tree)
    if len(file.paths) == 2 and not file.is_renamed:  # Two copies, such as old/ and new/.
        shared = posixpath.commonprefix([each.split("/")[::-1] for each in file.paths])
        prefixes.append(path.removesuffix("/".join(reversed(shared))))
    for prefix in ["", *prefixes]:
        if tree.has_here_or_in_package(path.removeprefix(prefix)):
            return prefix
    return None


def _prefix_of_new(path: str, tree: Tree) -> str:
    """Choose what leaves the most of the path's folders in existence."""

    def score(prefix: str) -> tuple[int, bool]:
        return tree.count_folders(path.removeprefix(prefix)), prefix.endswith("-packages/")

    best = max(_possible_prefixes(path, tree), key=score, default="")
    return best if any(score(best)) else ""


def _possible_prefixes(path: str, tree: Tree) -> list[str]:
    """None if the path starts with a folder of the project's, since it then means what it says."""
    folders, leaf = path.split("/")[:-1], tree.package.rpartition("/")[2]
    if not folders or (tree.has_here_or_in_package(folders[0]) and folders[:2] != [leaf, leaf]):
        return []
    lengths = []
    for number, name in enumerate(folders):
        if name == leaf:
            lengths.append(number)
        if name.startswith(leaf) or name.endswith("-packages"):
            lengths.append(number + 1)
    return ["/".join(folders[:length]) + "/" for length in lengths if length]


def _with_paths(file: FileDiff, paths: list[str]) -> FileDiff:
    if not file.is_git or paths == file.paths:
        return file
    names = [
        name if name == NO_FILE else side
        for name, side in zip(file.names, (f"a/{paths[0]}", f"b/{paths[-1]}"), strict=False)
    ]
    return replace(file, paths=paths, names=names)
