"""Carry patches one after another onto a new tree, and verify each. Nothing is written."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from vllm_fork.patchset.patch import Patch
from vllm_fork.pysource.modules import Modules
from vllm_fork.rebase import auto_resolve, interdiff, upstreamed
from vllm_fork.rebase.auto_resolve import Conflict
from vllm_fork.rebase.finding import Finding
from vllm_fork.rebase.interdiff import Interdiff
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
    CONFLICT = "conflict"
    FAILED = "failed"

    @property
    def stops(self) -> bool:
        return self in (Outcome.CONFLICT, Outcome.FAILED)

    @property
    def drops(self) -> bool:
        return self in (Outcome.MERGED, Outcome.SKIPPED)


@dataclass(frozen=True)
class Decision:
    """What a person made of a patch: a diff from the tree `parent`. With no diff, it is skipped."""

    parent: str | None = None
    diff: bytes = b""


@dataclass
class Step:
    """One patch as it was carried, from the tree `parent` to `tree`."""

    patch: Patch
    parent: str
    tree: str
    outcome: Outcome = Outcome.CLEAN
    resolutions: list[Finding] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    effect: Interdiff | None = None


@dataclass(frozen=True)
class Carrier:
    """Merges and verifies the patches of a series in turn."""

    index: Index
    rerere: RecordedResolutions
    decisions: Mapping[str, Decision]
    auto: bool
    verify: bool
    """Whether a problem stops the patch. It is reported either way."""

    def carry(self, old: Stack, onto: str) -> Iterator[Step]:
        """Yield a step for each patch.

        After a conflict it goes on without the files in conflict, so that all can be judged.
        """
        repository = self.index.repository
        tree, incomplete = repository.tree_of(onto), list[str]()
        for patch, base, commit in zip(
            old.series.patches, old.commits, old.commits[1:], strict=False
        ):
            step = self._step(patch, base, commit, tree)
            if incomplete and step.outcome not in (Outcome.CLEAN, Outcome.RESOLVED):
                detail = f"judged without the conflicting files of {', '.join(incomplete[-3:])}"
                step.warnings.append(Finding("after-conflict", "", "", detail))
            if step.conflicts:
                incomplete.append(patch.name)
            tree = step.tree
            yield step

    def _step(self, patch: Patch, base: str, commit: str, onto: str) -> Step:
        repository, decision = self.index.repository, self.decisions.get(patch.name)
        if decision and not decision.diff:
            return Step(patch, onto, onto, Outcome.SKIPPED)
        old = delta.between(repository, base, commit)
        if onto == repository.tree_of(base):
            return Step(patch, onto, repository.tree_of(commit), effect=interdiff.compare(old, old))

        result = auto_resolve.resolve(self.index, base, onto, commit, self.auto)
        outcome = Outcome.RESOLVED if result.resolutions else Outcome.CLEAN
        step = Step(patch, onto, result.tree, outcome, result.resolutions, result.conflicts)
        if step.conflicts:
            step.outcome = Outcome.CONFLICT
        else:
            self._judge(step, old, commit, result.moves)

        if step.outcome.stops or decision:
            conflict_key = (
                [(hunk.removed, hunk.added) for file in old for hunk in file.hunks],
                result.signature
                or [(n.kind, n.path, n.detail.partition(" (line")[0]) for n in step.problems],
            )
            if decision and decision.parent == onto:
                step = Step(patch, onto, self.index.apply(onto, decision.diff), Outcome.MANUAL)
                self._judge(step, old, commit, None)
                if not step.outcome.stops:
                    self.rerere.record(conflict_key, onto, step.tree)
            elif self.auto and (tree := self.rerere.replay(conflict_key, onto)):
                again = Step(patch, onto, tree, Outcome.REMEMBERED)
                again.resolutions.append(
                    Finding("remembered", "", "", "resolved by hand once before")
                )
                self._judge(again, old, commit, None)
                step = step if again.outcome.stops or again.outcome.drops else again
        if not step.outcome.drops:
            step.warnings += upstreamed.seems_merged(repository, old, base, onto)
        return step

    def _judge(
        self, step: Step, old: list[FileDelta], commit: str, moves: list[Move] | None
    ) -> None:
        if step.tree == step.parent:
            step.outcome = Outcome.MERGED
            return
        repository = self.index.repository
        new = delta.between(repository, step.parent, step.tree)
        trees = Modules(repository, commit), Modules(repository, step.tree)
        step.problems, step.warnings = checks.check(old, new, trees, moves)
        step.effect = interdiff.compare(old, new)
        if step.problems and self.verify:
            step.outcome = Outcome.FAILED
