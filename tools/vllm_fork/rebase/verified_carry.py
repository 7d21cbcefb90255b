"""Carry a series, type-check the result as a whole, and apply what a person decided about it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from vllm_fork import console
from vllm_fork.errors import ForkError
from vllm_fork.process import CommandFailed
from vllm_fork.rebase.carry import Carrier, Outcome, Step
from vllm_fork.rebase.finding import Finding, Findings
from vllm_fork.rebase.verify import checks
from vllm_fork.rebase.verify.typecheck.blame import CarriedPatch
from vllm_fork.rebase.verify.typecheck.series import TypeCheck, TypeReport


@dataclass(frozen=True)
class VerifiedCarrier:
    """A carrier whose steps have the type check's findings too."""

    carrier: Carrier
    types: TypeCheck
    is_trial: bool
    """Whether to go on past a stop."""

    def carry(self) -> tuple[list[Step], Findings]:
        """Return the steps, and what the type check found in the overlay.

        One round is enough, unless a patch that merged is replaced by a resolution, or a patch
        is parked: those after it are then merged and checked again.
        """
        merged: list[Step] = []
        while True:
            self._merge_rest(merged)
            report = self.check(merged, {})
            found = zip(merged, report.patches, strict=False)
            steps = [self._with_findings(*pair) for pair in found] + merged[len(report.patches) :]
            if not self.is_trial:
                steps = list(_up_to_a_stop(steps))
            for position, automatic in enumerate(steps):
                if step := self.carrier.settle(automatic) or self.carrier.park(automatic):
                    merged[position:] = [step]
                    break
            else:
                return list(_noting_conflicts(steps)), report.overlay

    def check(self, steps: list[Step], fixed_overlay: Mapping[str, bytes]) -> TypeReport:
        """Type-check some steps. Outside a trial, one that is in conflict is left out."""
        patches = [
            CarriedPatch(s.original.files, s.files, s.tree, [c.old_path for c in s.conflicts])
            for s in steps
            if self.is_trial or not s.conflicts
        ]
        try:
            return self.types.run(patches, fixed_overlay)
        except CommandFailed as failure:
            cause = f"The type check failed:{failure.tail}"
            if self.carrier.verify:
                raise ForkError(cause, "With --no-verify, it goes on without one.") from None
            console.warn(cause)
            return TypeReport([])

    def _merge_rest(self, steps: list[Step]) -> None:
        old, left = self.types.old, len(self.types.old.series.patches) - len(steps)
        if not left or (steps and steps[-1].outcome.stops and not self.is_trial):
            return
        title = f"Carrying {console.count(left, 'patch')} onto {self.types.pin}"
        onto = steps[-1].tree if steps else self.types.onto
        with console.progress(title, left if left > 3 else None) as advance:
            for step in self.carrier.carry(old, onto, start=len(steps)):
                steps.append(step)
                advance(1)
                if step.outcome.stops and not self.is_trial:
                    break

    def _with_findings(self, step: Step, found: Findings) -> Step:
        problems, warnings = checks.combine(Findings(step.problems, step.warnings), found)
        outcome = Outcome.FAILED if found.problems and self.carrier.verify else step.outcome
        return replace(step, outcome=outcome, problems=problems, warnings=warnings)


def _up_to_a_stop(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if step.outcome.stops:
            break


def _noting_conflicts(steps: list[Step]) -> Iterator[Step]:
    incomplete: list[str] = []
    for step in steps:
        if incomplete and step.outcome not in (Outcome.CLEAN, Outcome.RESOLVED):
            detail = f"judged without the conflicting files of {', '.join(incomplete[-3:])}"
            step.warnings.append(Finding("after-conflict", "", "", detail))
        if step.conflicts:
            incomplete.append(step.patch.name)
        yield step
