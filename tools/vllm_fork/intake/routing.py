"""Divide incoming patches among the projects whose files they change, and apply each share."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from vllm_fork.intake import exclusions, placing
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.applying import Applier
from vllm_fork.intake.sources import IncomingPatch
from vllm_fork.intake.targets import Targets
from vllm_fork.intake.tree import Tree
from vllm_fork.patchset import series
from vllm_fork.patchset.diff import NO_FILE, FileDiff
from vllm_fork.sync import store

_DEEPEST = 3
"""A package's folder is at most as deep as in `a/src/transformers/`."""


def place(targets: Targets, applier: Applier, base: str | None) -> list[AppliedPatches]:
    """Apply each project's patches to its series. `base` is for the chosen one, or the only one."""
    pin = targets.chosen
    with store.ensure(pin).open_reader() as repository:
        router = _Router(targets, Tree.of(repository, pin.commit, pin), applier.exclude)
        shares = router.divide(applier.incoming)
    results = []
    for name, incoming in shares.items():
        pin = targets.pin(name)
        length = len(targets.fork.series(name).patches) + len(incoming)
        series.check_length(f"patchset/{name}", length)
        its_base = base if len(shares) == 1 else targets.base_for(name, base)
        share = replace(applier, incoming=incoming)
        results.append(placing.place(targets.fork, pin, share, its_base))
    return results


class _Router:
    def __init__(self, targets: Targets, tree: Tree, exclude: Sequence[str]) -> None:
        self._targets, self._tree, self._exclude = targets, tree, exclude

    def divide(self, patches: Sequence[IncomingPatch]) -> dict[str, list[IncomingPatch]]:
        shares = defaultdict(list)
        for _, group in itertools.groupby(patches, lambda incoming: id(incoming.total or incoming)):
            commits = list(group)
            total = commits[0].total
            home = self._home((total or commits[0]).patch.files)
            totals = self._split(total, home) if total else {}
            for incoming in commits:
                for name, part in self._split(incoming, home).items():
                    if name in totals or not total:
                        shares[name].append(replace(part, total=totals.get(name)))
            for name, part in totals.items():
                if not any(commit.total is part for commit in shares[name]):
                    shares[name].append(part)
        return shares

    def _split(self, incoming: IncomingPatch, home: str) -> dict[str, IncomingPatch]:
        files = defaultdict(list)
        for file in incoming.patch.files:
            files[self._project_of(file) or home].append(file)
        return {
            name: replace(incoming, patch=replace(incoming.patch, files=its_files))
            for name, its_files in (files or {home: []}).items()
        }

    def _home(self, files: list[FileDiff]) -> str:
        """Return the project that gets a patch's other files, such as its tests."""
        names = list(filter(None, map(self._project_of, files)))
        return names[0] if names and self._targets.name not in names else self._targets.name

    def _project_of(self, file: FileDiff) -> str | None:
        """Return the project whose folder a path starts with. What is excluded starts no series."""
        written = [name for name in file.names if not name.startswith(NO_FILE)] or file.paths
        _, is_installed, path = written[-1].partition("\t")[0].rpartition("-packages/")
        parts = [part for part in path.split("/") if part not in ("", ".")]
        for depth, folder in enumerate(parts[:-1][:_DEEPEST]):
            is_in_package = self._tree.has(f"{self._tree.package}/{folder}")
            if folder == self._tree.package or (is_in_package and not is_installed):
                return self._targets.name
            if self._tree.has(folder) and not is_installed:
                return None
            if name := self._targets.by_folder.get(folder):
                is_excluded = exclusions.covers(self._exclude, "/".join(parts[depth:]))
                return None if is_excluded else name
        return None
