"""Type-check a whole carried series at once, and give each new fault to its patch."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from vllm_fork import console
from vllm_fork.patchset.config import Pin
from vllm_fork.rebase.finding import Finding, Findings
from vllm_fork.rebase.verify.typecheck import blame, judging
from vllm_fork.rebase.verify.typecheck.blame import CarriedPatch
from vllm_fork.rebase.verify.typecheck.checkout import IN_OVERLAY, SUFFIXES, Checkout, Version
from vllm_fork.rebase.verify.typecheck.comparison import Comparison
from vllm_fork.rebase.verify.typecheck.faults import Fault, Key
from vllm_fork.rebase.verify.typecheck.ty import UNDEFINED
from vllm_fork.series import delta
from vllm_fork.series.stack import Stack


@dataclass
class TypeReport:
    """What the type check found in each patch, and in the overlay."""

    patches: list[Findings]
    overlay: Findings = field(default_factory=Findings)


@dataclass(frozen=True)
class TypeCheck:
    """The type check of a series on its way from `old` onto the tree `onto`."""

    old: Stack
    onto: str
    pin: Pin
    overlay: Mapping[str, bytes]
    is_addition: bool
    """Whether the patches are new to the fork. What they were written with is then a warning."""
    scratch: Path
    _checkouts: dict[frozenset[str], Checkout] = field(default_factory=dict)

    def run(self, patches: Sequence[CarriedPatch], fixed: Mapping[str, bytes]) -> TypeReport:
        """Check the first patches of the series, and if those are all, the overlay too.

        `fixed` has the overlay's files whose imports were rewritten for the new base.
        """
        report = TypeReport([Findings() for _ in patches])
        if (comparison := self._comparison(patches, fixed)) is None:
            return report
        with console.progress("Checking types, before and after", 3) as advance:
            new, own = comparison.new_faults(advance, with_own=self.is_addition)
            for number, finding, is_problem in _findings(comparison, new, own):
                found = report.overlay if number is None else report.patches[number]
                (found.problems if is_problem else found.warnings).append(finding)
        return report

    def _comparison(
        self, patches: Sequence[CarriedPatch], fixed: Mapping[str, bytes]
    ) -> Comparison | None:
        """None if nothing can have broken."""
        repository = self.old.repository
        overlay = self.overlay if len(patches) == len(self.old.series.patches) else {}
        before = Version.of(repository.tree_of(self.old.commits[len(patches)]), overlay)
        base = Version.of(self.onto, overlay if self.is_addition else {})
        after = Version.of(patches[-1].tree if patches else self.onto, {**overlay, **fixed})
        if after == before and not self.is_addition:
            return None
        changed = delta.between(repository, self.onto, after.tree)
        paths = [path for file in changed for path in (file.old_path, file.path)]
        if after.overlay == base.overlay and not any(path.endswith(SUFFIXES) for path in paths):
            return None
        paths += [file.path for patch in patches for file in patch.old]
        roots = frozenset(path.partition("/")[0] for path in paths if path.endswith(SUFFIXES))
        roots |= {self.pin.vendor.package if self.pin.vendor else self.pin.name}
        if roots not in self._checkouts:
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            self._checkouts[roots] = Checkout(repository, folder, roots, self.pin.vendor)
        return Comparison(self._checkouts[roots], patches, before, base, after, changed)


def _findings(
    comparison: Comparison, new: list[Fault], own: list[Fault]
) -> Iterator[tuple[int | None, Finding, bool]]:
    """Each finding, after its patch's position or None for the overlay, and whether it stops."""
    checkout, patches = comparison.checkout, comparison.patches
    groups = defaultdict(list)
    for fault in sorted(new + own, key=_order):
        number = None
        if not fault.path.startswith(IN_OVERLAY):
            number = blame.culprit(patches, fault, partial(comparison.is_in, fault))
        if number is None or not patches[number].unmerged:
            message = "" if fault.rule == UNDEFINED else fault.message
            groups[number, fault.path, fault.key, message].append(fault)
    firsts = [faults[0] for faults in groups.values()]
    notes = checkout.explain(comparison.after, [f for f in firsts if f.rule in judging.NEED_NOTES])
    for (number, path, *_), faults in groups.items():
        old_files, files = checkout.files(comparison.before), checkout.files(comparison.after)
        fault, note = faults[0], notes.get(faults[0], "")
        is_certain = judging.is_certain(fault, note, old_files, files)
        finding = judging.finding(faults, files[path], note)
        if finding and (is_certain or fault not in own):
            yield number, finding, is_certain and fault not in own


def _order(fault: Fault) -> tuple[str, Key, int]:
    """Undefined names go by name and the rest by line, as the keys of resolutions have them."""
    return fault.path, fault.key if fault.rule == UNDEFINED else (), fault.lines[0]
