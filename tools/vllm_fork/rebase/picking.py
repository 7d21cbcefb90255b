"""Cherry-pick one patch onto the new stack, and decide what becomes of it. Nothing is written."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.merge.cherry_pick import Conflict, MergeResult, cherry_pick
from vllm_fork.merge.moves import Move
from vllm_fork.merge.note import Note
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.patch import Patch
from vllm_fork.rebase import dependencies, old_resolutions
from vllm_fork.rebase.dependencies import Absences, Refit
from vllm_fork.rebase.originals import Original
from vllm_fork.rebase.resolutions import Obstacle, Resolutions
from vllm_fork.rebase.transaction import Action, Options, Origin
from vllm_fork.series import delta
from vllm_fork.series.delta import FileDelta
from vllm_fork.series.stack import Index


class Outcome(enum.StrEnum):
    """What became of one patch."""

    CLEAN = "clean"
    RESOLVED = "resolved"
    REMEMBERED = "remembered"
    MANUAL = "manual"
    MERGED = "merged"
    SKIPPED = "skipped"
    PARKED = "parked"
    CONFLICT = "conflict"
    FAILED = "failed"
    WAITING = "waiting"
    """In a report, for a patch after the stop."""

    @property
    def stops(self) -> bool:
        return self in (Outcome.CONFLICT, Outcome.FAILED)

    @property
    def drops(self) -> bool:
        return self in (Outcome.MERGED, Outcome.SKIPPED, Outcome.PARKED)


@dataclass(frozen=True)
class Pick:
    """One patch as it was picked, from the tree `parent` to `tree`."""

    original: Original
    parent: str
    tree: str
    outcome: Outcome
    absences: Absences
    """What the stack lacked before it."""
    refit: Refit | None = None
    notes: Sequence[Note] = ()
    conflicts: Sequence[Conflict] = ()
    moves: Sequence[Move] | None = None
    """None if a person chose where its hunks go."""
    findings: Sequence[Finding] = ()
    needs: Sequence[str] = ()
    """The absent patches that it cannot do without."""
    key: str | None = None
    """What it has met, if a resolution was looked for."""
    attempt: "Pick | None" = field(default=None, repr=False)
    """If it is parked because it stopped: how it did."""

    @property
    def name(self) -> str:
        return self.original.name

    @property
    def patch(self) -> Patch:
        return self.original.patch

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.PROBLEM]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.WARNING]

    @property
    def merged_from(self) -> tuple[str, str]:
        """The base and the commit of its merge."""
        source = self.refit if self.refit and not self.refit.has_conflicts else self.original
        return source.base, source.commit

    @cached_property
    def files(self) -> list[FileDelta]:
        repository, original = self.original.repository, self.original
        if self.tree == self.parent:
            return []
        if (self.parent, self.tree) == tuple(
            map(repository.tree_of, (original.base, original.commit))
        ):
            return original.files
        return delta.between(repository, self.parent, self.tree)

    @property
    def absent_files(self) -> list[FileDelta]:
        """Its changes that the new stack lacks, although upstream does too."""
        if self.tree == self.parent and not self.conflicts:
            return [] if self.outcome is Outcome.MERGED else self.original.files
        paths = {conflict.old_path for conflict in self.conflicts}
        return [file for file in self.original.files if file.old_path in paths]

    @cached_property
    def absences_after(self) -> Absences:
        absent = {file.old_path for file in self.absent_files}
        return self.absences.after(self.original, self.refit, absent)


@dataclass(frozen=True)
class CherryPicker:
    index: Index
    resolutions: Resolutions
    options: Options
    target: Pin
    merges: dict[str, MergeResult] = field(default_factory=dict)
    """Those made so far, also before a stop."""

    def pick(self, original: Original, onto: str, earlier: Sequence[Pick]) -> Pick:
        """Merge a patch onto a tree. After a conflict, that tree lacks the files in conflict."""
        absences = earlier[-1].absences_after if earlier else Absences()
        absent = Pick(original, onto, onto, Outcome.SKIPPED, absences)
        if original.step.action is Action.PARK:
            return replace(absent, outcome=Outcome.PARKED)
        if original.step.action is not Action.PUSH:
            return absent
        refit = absences.refit(self.index, original, auto=self.options.auto)
        needs = [*original.needs, *(refit.needs if refit else ())]
        needs = [pick.name for pick in earlier if pick.name in needs and pick.absent_files]
        pick = replace(absent, refit=refit, needs=needs)
        merged = self._merge(pick)
        pick = self._judge_merge(pick, merged, earlier)
        if _parked(needs, earlier):
            return _park(pick)
        decision = original.step.decision
        if merged.unmerged:
            pick = self._resolve(pick, Obstacle(original.files, merged.unmerged))
        elif decision and decision.key:
            pick = self._apply_decision(replace(pick, key=decision.key))
        return _park(pick) if pick.conflicts and self.options.park_stops else pick

    def judge(self, pick: Pick, findings: Sequence[Finding], picks: Sequence[Pick]) -> Pick:
        """Return a pick with what the checks have found, and the outcome that follows."""
        if pick.outcome.drops:
            return pick
        pick = replace(pick, findings=[*pick.findings, *findings])
        if not pick.problems or pick.conflicts:
            return pick
        outcome = Outcome.FAILED if self.options.verify else pick.outcome
        absent = [other for other in picks if other.absent_files and other.name != pick.name]
        needed = [
            other.name
            for other in absent
            if any(dependencies.explains(other.absent_files, problem) for problem in pick.problems)
        ]
        if not needed and pick.original.step.origin is Origin.SERIES and self._is_on_its_pin(pick):
            needed = [other.name for other in absent]  # Nothing else has changed.
        return replace(pick, outcome=outcome, needs=list(dict.fromkeys([*pick.needs, *needed])))

    def revise(self, pick: Pick, picks: Sequence[Pick]) -> Pick | None:
        """Return what takes the place of a judged pick: a resolution, or its being parked."""
        if pick.outcome is Outcome.PARKED:
            return None
        if pick.outcome.stops and _parked(pick.needs, picks):
            return _park(pick)
        is_open = pick.outcome.stops or pick.original.step.decision
        if pick.key is None and (is_open or any(map(old_resolutions.was_a_stop, pick.warnings))):
            resolved = self._resolve(pick, Obstacle(pick.original.files, (), pick.findings))
            if resolved.outcome is not pick.outcome:
                return resolved
        return _park(pick) if pick.outcome.stops and self.options.park_stops else None

    def _merge(self, pick: Pick) -> MergeResult:
        direct = self._cherry_pick(pick.original.base, pick.parent, pick.original.commit)
        if not (direct.unmerged and pick.refit and not pick.refit.has_conflicts):
            return direct
        # Without the absent lines in its base, all that differs there is upstream's doing.
        merged = self._cherry_pick(pick.refit.base, pick.parent, pick.refit.commit)
        notes = list(merged.notes)
        if not pick.refit.is_plain:
            detail = "fitted to the absence of an earlier patch's lines"
            notes += [Note("neighbour", path, "", detail) for path in sorted(pick.refit.paths)]
        return replace(merged, notes=notes, unmerged=direct.unmerged)

    def _cherry_pick(self, base: str, onto: str, ours: str) -> MergeResult:
        key = f"{base} {onto} {ours}"
        if key not in self.merges or not self.index.repository.find(self.merges[key].tree):
            self.merges[key] = cherry_pick(self.index, base, onto, ours, auto=self.options.auto)
        return self.merges[key]

    def _judge_merge(self, pick: Pick, merged: MergeResult, earlier: Sequence[Pick]) -> Pick:
        outcome = Outcome.RESOLVED if merged.notes else Outcome.CLEAN
        pick = replace(
            pick, tree=merged.tree, outcome=outcome, notes=merged.notes, moves=merged.moves
        )
        if merged.conflicts:
            return replace(pick, outcome=Outcome.CONFLICT, conflicts=merged.conflicts)
        if pick.tree != pick.parent:
            return pick
        if pick.original.step.origin is Origin.NEW and not pick.needs:
            return replace(pick, outcome=Outcome.MERGED)
        # If what it builds on can come back, it is needed then, whatever upstream has.
        deleted = {other.name for other in earlier if other.original.step.action is Action.DELETE}
        is_taken = self._has_upstream_taken(pick.original)
        if is_taken and deleted.issuperset(pick.needs):
            return replace(pick, outcome=Outcome.MERGED, needs=())
        if any(other.original.step.action is Action.OMIT for other in earlier):
            return replace(pick, outcome=Outcome.SKIPPED)
        message = "it would change nothing here, although upstream has not merged it"
        if is_taken:
            message = "upstream has its result, but not the patch that it builds on"
        return replace(pick, outcome=Outcome.FAILED, findings=[Finding("empty", "", message)])

    def _has_upstream_taken(self, original: Original) -> bool:
        """Whether the new upstream has the patch's result, and the old one did not."""

        def has(pin: Pin) -> bool:
            tree = self.index.repository.tree_of(pin.commit)
            merged = cherry_pick(self.index, original.base, tree, original.commit, auto=True)
            return merged.tree == tree and not merged.conflicts

        return (
            original.pin.commit != self.target.commit and has(self.target) and not has(original.pin)
        )

    def _is_on_its_pin(self, pick: Pick) -> bool:
        return pick.original.pin.commit == self.target.commit

    def _resolve(self, pick: Pick, obstacle: Obstacle) -> Pick:
        """The patch as a person has resolved it, now or earlier. Or else as it is."""
        pick = self._apply_decision(replace(pick, key=obstacle.key))
        if pick.outcome is Outcome.MANUAL or not self.options.auto:
            return pick
        tree = self.resolutions.replay(obstacle, pick.parent)
        if tree in (None, pick.parent):
            return pick
        note = Note("remembered", "", "", "resolved by hand once before")
        return replace(_by_hand(pick, str(tree), Outcome.REMEMBERED), notes=[note])

    def _apply_decision(self, pick: Pick) -> Pick:
        decision = pick.original.step.decision
        if decision is None or decision.parent != pick.parent:
            return pick
        return _by_hand(pick, self.index.apply(pick.parent, decision.diff), Outcome.MANUAL)


def _by_hand(pick: Pick, tree: str, outcome: Outcome) -> Pick:
    return Pick(pick.original, pick.parent, tree, outcome, pick.absences, pick.refit, key=pick.key)


def _park(pick: Pick) -> Pick:
    parked = Pick(pick.original, pick.parent, pick.parent, Outcome.PARKED, pick.absences)
    return replace(parked, needs=pick.needs, attempt=pick)


def _parked(names: Sequence[str], picks: Sequence[Pick]) -> bool:
    """Whether one of these patches is parked."""
    return any(pick.name in names and pick.outcome is Outcome.PARKED for pick in picks)
