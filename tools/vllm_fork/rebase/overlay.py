"""The overlay as files of a git tree, so that checks see it as they see a patch."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import git
from vllm_fork.filetree import is_inside_tree
from vllm_fork.git import Entry, Repository
from vllm_fork.patchset.config import OVERLAY
from vllm_fork.patchset.diff import Hunk
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import encode

PREFIX = f"patchset/{OVERLAY}/"
"""What the path of an overlay file starts with in a report."""


@dataclass(frozen=True)
class Overlay:
    """The overlay's Python files, each as a change that adds it, by its path in the wheel."""

    files: Mapping[str, FileDelta]

    @classmethod
    def store(cls, repository: Repository, texts: Mapping[str, bytes]) -> "Overlay":
        """Write the Python files among these to a repository."""
        paths = [path for path in texts if path.endswith((".py", ".pyi")) and is_inside_tree(path)]
        if not paths:
            return cls({})
        with tempfile.TemporaryDirectory(prefix="vllm-fork-") as folder:
            copies = [Path(folder, str(number)) for number in range(len(paths))]
            for copy, path in zip(copies, paths, strict=True):
                copy.write_bytes(texts[path])
            listing = encode("".join(f"{copy}\n" for copy in copies))
            ids = repository.text("hash-object", "-w", "--stdin-paths", stdin=listing).split()
        files = {}
        for path, blob in zip(paths, ids, strict=True):
            hunk = Hunk("", 0, 1, [b"+" + line for line in texts[path].splitlines()])
            files[path] = FileDelta(repository, path, path, None, Entry(git.FILE, blob), [hunk])
        return cls(files)

    @property
    def entries(self) -> dict[str, Entry | None]:
        return {path: file.new for path, file in self.files.items()}
