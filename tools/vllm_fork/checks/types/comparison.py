"""The faults of a merged series that neither the old series nor the new base alone has."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from vllm_fork.checks import interfaces
from vllm_fork.checks.change import Change, MergedSeries
from vllm_fork.checks.types.checkout import Checkout
from vllm_fork.checks.types.faults import KINDS, OVERRIDES, OVERRIDES_NOTHING, SYNTAX, Fault, Key
from vllm_fork.checks.types.selection import Selection
from vllm_fork.pysource import modules, walking
from vllm_fork.pysource.nodes import bound
from vllm_fork.series import stack
from vllm_fork.series.delta import FileDelta

_OPPOSITE = {OVERRIDES: OVERRIDES_NOTHING, OVERRIDES_NOTHING: OVERRIDES}


@dataclass(frozen=True)
class Comparison:
    """The versions of the source that a series has. ty runs once on each that it must."""

    checkout: Checkout
    series: MergedSeries
    changed: list[FileDelta]
    """What the patches change on their new base, in the files that are to be checked."""
    whole: set[str]
    """The files that are to be checked in every line."""

    def new_faults(self) -> tuple[list[Fault], list[Fault]]:
        """Return the faults that the merge made, and those that the patches were written with."""
        series, overlay = self.series, self.series.overlay
        by_path = self.checkout.check(series.after, self._selection.checked, self._selection.probed)
        faults = [
            fault
            for in_file in by_path.values()
            if all(fault.rule != SYNTAX for fault in in_file)
            for fault in in_file
            if self._counts(fault) and self._selection.covers(fault)
        ]
        renamed = {file.path: file.old_path for file in self.changed}
        in_patches = [fault for fault in faults if fault.path not in overlay]
        base = self._keys(series.base, in_patches, lambda path: {renamed.get(path, path)})
        faults = [fault for fault in faults if fault.key not in base[fault.path]]

        in_overlay = [fault for fault in faults if fault.path in overlay]
        if series.current == series.before:
            was = self._keys(series.before, faults, self._old_paths)
        else:
            was = self._keys(series.current, in_overlay, self._old_paths)
            was |= self._keys(series.before, [*{*faults} - {*in_overlay}], self._old_paths)
        faults = [fault for fault in faults if _is_new(fault, was[fault.path], base[fault.path])]
        faults = _without_consequences(faults, self.checkout.files(series.after))
        written = [fault for fault in faults if fault.key in was[fault.path]]
        return (
            [fault for fault in faults if fault.key not in was[fault.path]],
            [fault for fault in written if fault.rule != OVERRIDES and fault.path not in overlay],
        )

    def is_in(self, fault: Fault, patch: Change) -> bool:
        """Return whether a fault is there part of the way through the series."""
        overlay = {path: change.new_files[0].new for path, change in self.series.overlay.items()}
        with stack.scratch_index(self.series.repository) as index:
            tree = index.put(patch.merged.tree, overlay)
        return fault.key in self._keys(tree, [fault], lambda path: {path})[fault.path]

    def awaits_a_conflict(self, fault: Fault) -> bool:
        """Return whether the fault may go once the files that are in conflict are merged."""
        if any(self._held_back[path] & fault.names for path in ("", fault.path)):
            return True
        if not any(fault.path in patch.unmerged for patch in self.series.patches):
            return False
        # What is missing from the file may be the very change to that line.
        final = self.checkout.files(self.series.before).get(fault.path, b"")
        return not (self._selection.is_on_our_lines(fault) and fault.code.encode() in final)

    @cached_property
    def _selection(self) -> Selection:
        return Selection(self.changed, self.whole, self.checkout.files(self.series.after))

    def _keys(
        self, tree: str, faults: list[Fault], sources_of: Callable[[str], set[str]]
    ) -> dict[str, set[Key]]:
        """Look for some faults in a tree. Return the keys found, by the faults' own paths.

        `sources_of` gives the files that stand for a path in that tree.
        """
        sources = {path: sources_of(path) for path in {fault.path for fault in faults}}
        probed = {source for path in self._selection.probed for source in sources.get(path, ())}
        by_source = self.checkout.check(tree, set().union(*sources.values()), probed)
        keys = defaultdict[str, set[Key]](set)
        for path, in_tree in sources.items():
            keys[path] = {fault.key for source in in_tree for fault in by_source[source]}
        return keys

    def _old_paths(self, path: str) -> set[str]:
        """A patch's code may have come from any file that the patch had."""
        sources = {path}
        for patch in self.series.patches:
            if any(file.path == path for file in patch.new_files):
                sources |= {file.path for file in patch.old_python}
        return sources

    def _counts(self, fault: Fault) -> bool:
        if fault.rule == "import-not-found":  # Other projects and compiled modules never resolve.
            module = fault.quoted[0]
            wanted = f".{module.lstrip('.')}." if module.startswith(".") else f"/.{module}."
            return any(wanted in f"/.{name}." for name in self._lost_modules)
        return True

    @cached_property
    def _lost_modules(self) -> list[str]:
        series = self.series
        lost = {file.old_path for file in self.changed if file.old and file.path != file.old_path}
        for tree in {series.before, series.current, series.base}:
            changes = series.repository.changes(tree, series.after)
            lost |= {change.path for change in changes if not change.new}
        return [modules.name_of_file(path) for path in lost if path.endswith((".py", ".pyi"))]

    @cached_property
    def _held_back(self) -> dict[str, set[str]]:
        """The names that files in conflict would have brought to each file, and with "" to all."""
        files = [
            file
            for patch in self.series.patches
            for file in patch.old_files
            if file.old_path in patch.unmerged
        ]
        changes = interfaces.compare(files)
        names = defaultdict(set, {"": changes.names | changes.added})
        for file in files:
            names[file.path] |= _words(file.after) - _words(file.before)
        return names


def _is_new(fault: Fault, was: set[Key], base: set[Key]) -> bool:
    if fault.rule in _OPPOSITE:
        opposite = (_OPPOSITE[fault.rule], *fault.key[1:])
        return opposite in base or (opposite in was and fault.key not in was)
    return True


def _without_consequences(faults: list[Fault], files: Mapping[str, bytes]) -> list[Fault]:
    """Nothing overrides a base that cannot be imported, and that is one fault and not many."""
    unresolved = defaultdict[str, set[str]](set)
    for fault in faults:
        if KINDS[fault.rule] == "import":
            for *_, node in walking.walk(files[fault.path], fault.lines):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    unresolved[fault.path] |= {name.partition(".")[0] for name in bound(node)}

    def follows(fault: Fault) -> bool:
        headings = re.findall(rb"class %b\b[^:]*" % fault.key[1].encode(), files[fault.path])
        return not unresolved[fault.path].isdisjoint(_words(b" ".join(headings)))

    return [fault for fault in faults if fault.rule != OVERRIDES_NOTHING or not follows(fault)]


def _words(text: bytes) -> set[str]:
    return {word.decode() for word in re.findall(rb"\w+", text)}
