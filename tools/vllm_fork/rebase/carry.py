"""Carry patches one after another onto a new tree, and check each alone. Nothing is written."""

import enum
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from vllm_fork.patchset.patch import Patch
from vllm_fork.pysource.modules import Modules
from vllm_fork.rebase import auto_resolve, interdiff, stored_formats, upstreamed
from vllm_fork.rebase.auto_resolve import Conflict
from vllm_fork.rebase.finding import Finding
from vllm_fork.rebase.interdiff import Interdiff
from vllm_fork.rebase.meaning import checks as meaning
from vllm_fork.rebase.moves import Move
from vllm_fork.rebase.rerere import RecordedResolutions
from vllm_fork.rebase.verify import checks
from vllm_fork.series import delta
from vllm_fork.series.delta import FileDelta
from vllm_fork.series.stack import Index, Stack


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

    @property
    def stops(self) -> bool:
        return self in (Outcome.CONFLICT, Outcome.FAILED)

    @property
    def drops(self) -> bool:
        return self in (Outcome.MERGED, Outcome.SKIPPED, Outcome.PARKED)


@dataclass(frozen=True)
class Decision:
    """What a person made of a patch: a diff from the tree `parent`. With no diff, it is skipped."""

    parent: str | None = None
    diff: bytes = b""


@dataclass(frozen=True)
class Original:
    """A patch on its old base, where it leads from the commit `base` to `commit`."""

    patch: Patch
    base: str
    commit: str
    files: list[FileDelta]


@dataclass
class Step:
    """One patch as it was carried, from the tree `parent` to `tree`."""

    original: Original
    parent: str
    tree: str
    outcome: Outcome = Outcome.CLEAN
    resolutions: list[Finding] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    effect: Interdiff | None = None
    files: list[FileDelta] = field(default_factory=list)
    is_settled: bool = False
    """Whether a person's decision, or one that is remembered, has been looked for."""
    conflict_key: object = None
    """If it was resolved by hand, now or earlier: what it had stopped for."""
    stopped: "Step | None" = None
    """If it was parked because it stopped: the attempt that did."""

    @property
    def patch(self) -> Patch:
        return self.original.patch


@dataclass(frozen=True)
class Carrier:
    """Merges and verifies the patches of a series in turn."""

    index: Index
    rerere: RecordedResolutions
    decisions: Mapping[str, Decision]
    auto: bool
    verify: bool
    """Whether a problem stops the patch. It is reported either way."""
    is_addition: bool = False
    """Whether the patches are new to the fork, so that nobody has accepted their faults."""
    parked: Collection[str] = ()
    """The patches that a person has parked."""
    parks_stops: bool = False
    """Whether every patch that stops is parked."""

    def carry(self, old: Stack, onto: str, start: int = 0) -> Iterator[Step]:
        """Yield a step for each patch from the position `start` on.

        After a conflict it goes on without the files in conflict, so that all can be judged.
        """
        repository = self.index.repository
        tree = repository.tree_of(onto)
        for position, patch in enumerate(old.series.patches[start:], start):
            base, commit = old.commits[position : position + 2]
            files = delta.between(repository, base, commit)
            step = self._step(Original(patch, base, commit, files), tree)
            tree = step.tree
            yield step

    def settle(self, step: Step) -> Step | None:
        """Return what a person made of a patch that git merged, now or for the same problems."""
        is_open = step.outcome.stops or step.patch.name in self.decisions
        if step.is_settled or not (is_open or stored_formats.warnings_in_key(step.warnings)):
            return None
        return self._by_hand(step, [])

    def park(self, step: Step) -> Step | None:
        """Return a step that has stopped as parked, if that was asked for."""
        if not (self.parks_stops and step.outcome.stops) or step.stopped:
            return None
        parent = step.parent
        return Step(step.original, parent, parent, Outcome.PARKED, is_settled=True, stopped=step)

    def _step(self, original: Original, onto: str) -> Step:
        repository, decision = self.index.repository, self.decisions.get(original.patch.name)
        if original.patch.name in self.parked:
            return Step(original, onto, onto, Outcome.PARKED, is_settled=True)
        if decision and not decision.diff:
            return Step(original, onto, onto, Outcome.SKIPPED, is_settled=True)
        base, commit, old = original.base, original.commit, original.files
        if onto == repository.tree_of(base):
            step = Step(original, onto, repository.tree_of(commit), files=old)
            step.effect = interdiff.compare(old, old)
            if self.is_addition:
                self._take(step, *checks.uncompilable([], old))
            return step

        result = auto_resolve.resolve(self.index, base, onto, commit, self.auto)
        outcome = Outcome.RESOLVED if result.resolutions else Outcome.CLEAN
        step = Step(original, onto, result.tree, outcome, result.resolutions, result.conflicts)
        if step.conflicts:
            step.outcome, step.files = Outcome.CONFLICT, delta.between(repository, onto, step.tree)
            step.warnings += upstreamed.seems_merged(repository, old, base, onto)
        else:
            self._judge(step, result.moves)
        # Where git merged it, the key is made of its problems, and so must wait for the type check.
        if result.signature:
            step.is_settled = True
            return self._by_hand(step, result.signature) or step
        return step

    def _by_hand(self, automatic: Step, signature: list[object]) -> Step | None:
        """The patch as a person has resolved it, now or earlier."""
        original, onto = automatic.original, automatic.parent
        problems = stored_formats.warnings_in_key(automatic.warnings) + automatic.problems
        key = stored_formats.conflict_key(original.files, signature, problems)
        decision = self.decisions.get(original.patch.name)
        if decision and decision.parent == onto:
            tree = self.index.apply(onto, decision.diff)
            step = Step(original, onto, tree, Outcome.MANUAL, is_settled=True, conflict_key=key)
            self._judge(step, None)
            if not step.outcome.stops:
                self.rerere.record(key, onto, step.tree)
            return step
        if self.auto and (replayed := self.rerere.replay(key, onto)):
            step = Step(
                original, onto, replayed, Outcome.REMEMBERED, is_settled=True, conflict_key=key
            )
            step.resolutions.append(Finding("remembered", "", "", "resolved by hand once before"))
            self._judge(step, None)
            if not (step.outcome.stops or step.outcome.drops):
                return step
        return None

    def _judge(self, step: Step, moves: list[Move] | None) -> None:
        if step.tree == step.parent:
            step.outcome = Outcome.MERGED
            return
        repository, original = self.index.repository, step.original
        old, step.files = original.files, delta.between(repository, step.parent, step.tree)
        trees = Modules(repository, original.commit), Modules(repository, step.tree)
        problems, warnings = checks.check(old, step.files, trees, moves, self.is_addition)
        four = original.base, original.commit, step.parent, step.tree
        changed = meaning.check(repository, four, old, step.files, moves)
        self._take(step, problems + changed.problems, warnings + changed.warnings)
        step.effect = interdiff.compare(old, step.files)
        step.warnings += upstreamed.seems_merged(repository, old, original.base, step.parent)

    def _take(self, step: Step, problems: list[Finding], warnings: list[Finding]) -> None:
        step.problems, step.warnings = problems, warnings
        if problems and self.verify:
            step.outcome = Outcome.FAILED
