"""Show ty one version of the source after another, in one scratch folder."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from vllm_fork.checks.types import faults, probes, ty
from vllm_fork.checks.types.faults import Fault
from vllm_fork.filetree import is_inside_tree
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Vendoring
from vllm_fork.pysource import sources
from vllm_fork.text import as_utf8

SUFFIXES = (".py", ".pyi")


class Checkout:
    """The Python files under some top-level paths, laid out as the wheel has them."""

    def __init__(
        self, repository: Repository, folder: Path, roots: Collection[str], vendor: Vendoring | None
    ) -> None:
        self._repository, self._roots, self._vendor = repository, roots, vendor
        self._project = ty.Project(folder)
        self._files: dict[str, dict[str, bytes]] = {}
        self._written: dict[str, bytes] = {}
        self._faults: dict[tuple[str, str, bool], list[Fault]] = {}

    def files(self, tree: str) -> dict[str, bytes]:
        """Return a tree's files by path."""
        if tree not in self._files:
            texts = sources.read_all(self._repository, tree, *sorted(self._roots))
            self._files[tree] = {path: text for path, text in texts.items() if _is_checkable(path)}
        return self._files[tree]

    def check(
        self, tree: str, paths: Collection[str], probed: Collection[str]
    ) -> dict[str, list[Fault]]:
        """Return the faults of each file, which are none if the tree lacks it.

        Files in `probed` get probes. ty runs only on what it has not seen.
        """
        files = self.files(tree) if paths else {}
        slots = {path: (tree, path, path in probed) for path in sorted(paths)}
        texts, added = {}, {}
        for path in slots:
            if path in files and slots[path] not in self._faults:
                texts[path] = _readable(files[path])
                added[path] = probes.for_file(texts[path]) if path in probed else probes.Probes()
        if texts:
            self._write(files | {path: texts[path] + added[path].text.encode() for path in texts})
            by_place = self._project.check([self._place(path) for path in texts])
            for path, text in texts.items():
                diagnostics = by_place.get(self._place(path), [])
                self._faults[slots[path]] = faults.read(path, text, added[path], diagnostics)
        return {path: self._faults.get(slot, []) for path, slot in slots.items()}

    def explain(self, tree: str, wanted: list[Fault]) -> dict[Fault, str]:
        """Return ty's note on each of some faults, if it has one."""
        if not wanted:
            return {}
        files, paths = self.files(tree), {fault.path for fault in wanted}
        self._write(files | {path: _readable(files[path]) for path in paths})
        notes = self._project.explain([self._place(path) for path in sorted(paths)])
        return {f: notes.get((f.rule, self._place(f.path), f.lines[0]), "") for f in wanted}

    def _place(self, path: str) -> str:
        if self._vendor and path.startswith(f"{self._vendor.package}/"):
            return self._vendor.into + path.removeprefix(self._vendor.package)
        return path

    def _write(self, files: Mapping[str, bytes]) -> None:
        """Make the folder hold these files, by writing only what differs."""
        source = self._project.source
        wanted = {self._place(path): text for path, text in files.items()}
        for place in self._written.keys() - wanted.keys():
            (source / place).unlink()
            with contextlib.suppress(OSError):  # An empty folder would still be a package.
                for folder in Path(place).parents[:-1]:
                    (source / folder).rmdir()
        changed = {p: text for p, text in wanted.items() if self._written.get(p) != text}
        for name in {place.rpartition("/")[0] for place in changed}:
            (source / name).mkdir(parents=True, exist_ok=True)
        for place, text in changed.items():
            name = f"{source}/{place}"  # For thousands of files, `Path` takes as long as the disk.
            if place in self._written:  # Some file systems flush a file that is overwritten.
                os.unlink(name)
            with open(name, "wb") as file:
                file.write(text)
        self._written = wanted


def _is_checkable(path: str) -> bool:
    return path.isprintable() and is_inside_tree(path)


def _readable(text: bytes) -> bytes:
    """ty reads only UTF-8, and takes settings from a script's header. Probes start a new line."""
    plain = as_utf8(text).decode(errors="replace").replace("/// script", "///_script")
    return plain.encode().removesuffix(b"\n") + b"\n"
