"""The faults of a carried series that neither the old series nor the new base alone has."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from vllm_fork.pysource import modules, walking
from vllm_fork.pysource.nodes import bound
from vllm_fork.rebase.verify.typecheck import interfaces
from vllm_fork.rebase.verify.typecheck.blame import CarriedPatch
from vllm_fork.rebase.verify.typecheck.checkout import IN_OVERLAY, Checkout, Version
from vllm_fork.rebase.verify.typecheck.faults import (
    KINDS,
    OVERRIDES,
    OVERRIDES_NOTHING,
    SYNTAX,
    Fault,
    Key,
)
from vllm_fork.rebase.verify.typecheck.scope import Scope
from vllm_fork.rebase.verify.typecheck.trimming import Wanted
from vllm_fork.series.delta import FileDelta

_OPPOSITE = {OVERRIDES: OVERRIDES_NOTHING, OVERRIDES_NOTHING: OVERRIDES}


@dataclass(frozen=True)
class Comparison:
    """Three versions of the source, on each of which ty runs once."""

    checkout: Checkout
    patches: Sequence[CarriedPatch]
    before: Version
    """The series on the base that it was written for."""
    base: Version
    """The new base. It has the overlay only if that was written for it, as when adding patches."""
    after: Version
    changed: list[FileDelta]
    """From `base` to `after`."""

    def new_faults(
        self, advance: Callable[[int], None], *, with_own: bool
    ) -> tuple[list[Fault], list[Fault]]:
        """Return the new faults, and with `with_own` those that the patches were written with.

        `advance` is called after each of the three versions.
        """
        scope = self._scope
        found = self.checkout.check(self.after, scope.checked, scope.probed)
        faults = [
            fault
            for in_file in found.values()
            if all(each.rule != SYNTAX for each in in_file)
            for fault in in_file
            if self._counts(fault) and scope.covers(fault)
        ]
        advance(1)
        if self.before == self.after:
            was = {path: {fault.key for fault in in_file} for path, in_file in found.items()}
        else:
            was = self._keys(self.before, faults, self._old_paths)
        advance(1)
        if with_own:  # The overlay is not among what is added.
            was |= {path: set() for path in was if path.startswith(IN_OVERLAY)}
        faults = [fault for fault in faults if with_own or fault.key not in was[fault.path]]
        renamed = {file.path: file.old_path for file in self.changed}
        base = self._keys(self.base, faults, lambda path: {renamed.get(path, path)})
        advance(1)
        faults = [fault for fault in faults if _is_new(fault, was[fault.path], base[fault.path])]
        faults = _without_consequences(faults, self.checkout.files(self.after))
        return (
            [fault for fault in faults if fault.key not in was[fault.path]],
            [fault for fault in faults if fault.key in was[fault.path] and fault.rule != OVERRIDES],
        )

    def is_in(self, fault: Fault, tree: str) -> bool:
        """Return whether a fault is there part of the way through the series."""
        version = Version(tree, self.after.overlay)
        return fault.key in self._keys(version, [fault], lambda path: {path})[fault.path]

    @cached_property
    def _scope(self) -> Scope:
        return Scope(self.changed, self.checkout.files(self.after))

    def _keys(
        self, version: Version, faults: list[Fault], sources_of: Callable[[str], set[str]]
    ) -> dict[str, set[Key]]:
        """Look for some faults in a version. Return the keys found, by the faults' own paths.

        `sources_of` gives the files that stand for a path in that version.
        """
        sources = {path: sources_of(path) for path in {fault.path for fault in faults}}
        words = defaultdict[str, set[str]](set)
        for fault in faults:
            for source in sources[fault.path]:
                words[source] |= fault.telltales
        wanted = {source: Wanted(words=frozenset(each)) for source, each in words.items()}
        probed = {each for path in self._scope.probed for each in sources.get(path, ())}
        found = self.checkout.check(version, wanted, probed)
        return {
            path: {fault.key for source in each for fault in found[source]}
            for path, each in sources.items()
        }

    def _old_paths(self, path: str) -> set[str]:
        """A patch's code may have come from any file that the patch had."""
        touching = (p for p in self.patches if any(file.path == path for file in p.new))
        return {path, *(file.path for patch in touching for file in patch.old if file.is_python)}

    def _counts(self, fault: Fault) -> bool:
        if fault.rule == "import-not-found":  # Other projects and compiled modules never resolve.
            module = fault.quoted[0]
            wanted = f".{module.lstrip('.')}." if module.startswith(".") else f"/.{module}."
            return any(wanted in f"/.{name}." for name in self._lost_modules)
        return all(self._held_back[path].isdisjoint(fault.names) for path in ("", fault.path))

    @cached_property
    def _lost_modules(self) -> list[str]:
        once, now = (self.checkout.files(version) for version in (self.before, self.after))
        lost = {*once, *(file.old_path for file in self.changed if file.old)} - now.keys()
        return [modules.name_of_file(path) for path in lost]

    @cached_property
    def _held_back(self) -> dict[str, set[str]]:
        """The names that files in conflict would have brought to each file, and with "" to all.

        What uses them can be judged only once those are merged.
        """
        files = [f for patch in self.patches for f in patch.old if f.old_path in patch.unmerged]
        changes = interfaces.compare(files)
        names = defaultdict(set, {"": changes.names | changes.added})
        for file in files:
            names[file.path] |= _words(file.after) - _words(file.before)
        return names


def _is_new(fault: Fault, was: set[Key], base: set[Key]) -> bool:
    if fault.key in base:
        return False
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
