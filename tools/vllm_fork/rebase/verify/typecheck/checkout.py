"""Show ty one version of the source after another, in one scratch folder."""

import contextlib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import git
from vllm_fork.filetree import is_inside_tree
from vllm_fork.git import Repository
from vllm_fork.patchset.config import OVERLAY, Vendoring
from vllm_fork.rebase.verify.typecheck import faults, probes, trimming, ty
from vllm_fork.rebase.verify.typecheck.faults import SYNTAX, Fault
from vllm_fork.rebase.verify.typecheck.trimming import Wanted
from vllm_fork.text import as_utf8

IN_OVERLAY = f"patchset/{OVERLAY}/"
"""What the path of an overlay file starts with, here as in the report."""

SUFFIXES = (".py", ".pyi")


@dataclass(frozen=True)
class Version:
    """A git tree, with the overlay's Python files beside it."""

    tree: str
    overlay: frozenset[tuple[str, bytes]]

    @classmethod
    def of(cls, tree: str, overlay: Mapping[str, bytes]) -> "Version":
        files = ((IN_OVERLAY + p, text) for p, text in overlay.items() if _is_checkable(p))
        return cls(tree, frozenset(files))


class Checkout:
    """The Python files under some top-level paths, laid out as the wheel has them."""

    def __init__(
        self, repository: Repository, folder: Path, roots: Collection[str], vendor: Vendoring | None
    ) -> None:
        self._repository, self._roots, self._vendor = repository, roots, vendor
        self._project = ty.Project(folder)
        self._blobs: dict[str, bytes] = {}
        self._files: dict[Version, dict[str, bytes]] = {}
        self._written: dict[str, bytes] = {}
        self._faults: dict[tuple[Version, str, Wanted | None, bool], list[Fault]] = {}

    def files(self, version: Version) -> dict[str, bytes]:
        """Return a version's files by path."""
        if version not in self._files:
            ids = {
                path: entry.id
                for path, entry in self._repository.entries(version.tree, *self._roots).items()
                if _is_checkable(path) and entry.mode in (git.FILE, git.EXECUTABLE)
            }
            if unread := [blob for blob in ids.values() if blob not in self._blobs]:
                self._blobs.update(zip(unread, self._repository.blobs(unread), strict=True))
            files = {path: self._blobs[blob] for path, blob in ids.items()}
            self._files[version] = files | dict(sorted(version.overlay))
        return self._files[version]

    def check(
        self, version: Version, wanted: Mapping[str, Wanted | None], probed: Collection[str]
    ) -> dict[str, list[Fault]]:
        """Return the faults of each file, which are none if the version lacks it.

        Of its functions, only the wanted ones are looked into, or with None all. Files in `probed`
        get probes. ty runs only on what it has not seen.
        """
        files = self.files(version)
        slots = {path: (version, path, wanted[path], path in probed) for path in sorted(wanted)}
        texts, added = {}, {}
        for path in slots:
            if path in files and slots[path] not in self._faults:
                text, part = _readable(files[path]), wanted[path]
                texts[path] = trimming.trim(text, part) if part else text
                added[path] = probes.for_file(texts[path]) if path in probed else probes.Probes()
        if texts:
            self._write(files | {path: texts[path] + added[path].text.encode() for path in texts})
            found = self._project.check([self._place(path) for path in texts])
            for path, text in texts.items():
                diagnostics = found.get(self._place(path), [])
                self._faults[slots[path]] = faults.read(path, text, added[path], diagnostics)
            unparsed = [p for p in texts if any(f.rule == SYNTAX for f in self._faults[slots[p]])]
            whole = dict.fromkeys(path for path in unparsed if wanted[path])
            for path, in_file in self.check(version, whole, probed).items():
                self._faults[slots[path]] = in_file
        return {path: self._faults.get(slot, []) for path, slot in slots.items()}

    def explain(self, version: Version, wanted: list[Fault]) -> dict[Fault, str]:
        """Return ty's note on each of some faults, if it has one."""
        if not wanted:
            return {}
        files, paths = self.files(version), {fault.path for fault in wanted}
        self._write(files | {path: _readable(files[path]) for path in paths})
        notes = self._project.explain([self._place(path) for path in sorted(paths)])
        return {f: notes.get((f.rule, self._place(f.path), f.lines[0]), "") for f in wanted}

    def _place(self, path: str) -> str:
        if self._vendor and path.startswith(f"{self._vendor.package}/"):
            return self._vendor.into + path.removeprefix(self._vendor.package)
        return path.removeprefix(IN_OVERLAY)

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
    return path.endswith(SUFFIXES) and path.isprintable() and is_inside_tree(path)


def _readable(text: bytes) -> bytes:
    """ty reads only UTF-8, and takes settings from a script's header. Probes start a new line."""
    plain = as_utf8(text).decode(errors="replace").replace("/// script", "///_script")
    return plain.encode().removesuffix(b"\n") + b"\n"
