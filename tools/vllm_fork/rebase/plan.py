"""Work out a whole job, without changing the fork."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from vllm_fork.errors import ForkError
from vllm_fork.filetree import read_folder
from vllm_fork.git import Repository
from vllm_fork.patchset import config
from vllm_fork.patchset.features import FeatureChoice
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.series import Series
from vllm_fork.process import CommandFailed
from vllm_fork.pysource.modules import Modules
from vllm_fork.rebase import (
    class_changes,
    diagnosis,
    gate_update,
    git_merge,
    kept,
    overlay_imports,
    upstream_changes,
)
from vllm_fork.rebase.carry import Carrier, Decision, Step
from vllm_fork.rebase.class_changes import ClassChange
from vllm_fork.rebase.diagnosis import Diagnosis
from vllm_fork.rebase.finding import Finding, Findings
from vllm_fork.rebase.gate_update import GateUpdate
from vllm_fork.rebase.job import RebaseJob
from vllm_fork.rebase.meaning import checks as meaning
from vllm_fork.rebase.rerere import RecordedResolutions
from vllm_fork.rebase.upstream_changes import UpstreamChanges
from vllm_fork.rebase.verified_carry import VerifiedCarrier
from vllm_fork.rebase.verify import checks
from vllm_fork.rebase.verify.typecheck.series import TypeCheck
from vllm_fork.series import stack
from vllm_fork.series.patch_files import FileUpdates
from vllm_fork.sync import store


@dataclass
class Plan:
    """What a job would do to each patch and to the overlay."""

    job: RebaseJob
    is_trial: bool
    repository: Repository
    current: Series
    start: list[str]
    """The target's commit and, for `add`, those of the series that the patches go on top of."""
    steps: list[Step] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    """The patches after the one at which it stopped."""
    upstream_side: dict[tuple[str, str], UpstreamChanges] = field(default_factory=dict)
    """For each conflict, by patch and path."""
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)
    """For each patch that stopped."""
    classes: dict[str, list[ClassChange]] = field(default_factory=dict)
    """For each patch, what upstream did to the classes that it edits."""
    gate: GateUpdate = field(default_factory=GateUpdate)
    overlay_problems: list[Finding] = field(default_factory=list)
    overlay_warnings: list[Finding] = field(default_factory=list)
    overlay_fixes: list[Finding] = field(default_factory=list)
    overlay_changes: FileUpdates = field(default_factory=dict)

    @property
    def stopped_step(self) -> Step | None:
        return next((step for step in self.steps if step.outcome.stops), None)

    @property
    def is_complete(self) -> bool:
        return not (self.stopped_step or (self.overlay_problems and self.job.verify))


def make(fork: Fork, job: RebaseJob, *, trial: bool) -> Plan:
    """Work out a job's plan. A trial goes on past a stop, to report on every patch."""
    store.ensure(job.source)
    plan = Plan(job, trial, store.ensure(job.target), fork.series(job.series), [job.target.commit])
    plan.gate = gate_update.plan(fork, job, plan.repository)
    choice = FeatureChoice(fork.config().features, job.variant.features if job.variant else None)
    files = read_folder(fork.patchset / config.OVERLAY)
    overlay = {path: file.content for path, file in files.items() if choice.has_overlay_file(path)}
    left_out = [p.name for p in plan.current.patches if not choice.has_patch(job.series, p.name)]
    decisions = job.decisions | dict.fromkeys(left_out, Decision())
    with (
        plan.repository.open_reader() as repository,
        stack.scratch_index(repository) as index,
        tempfile.TemporaryDirectory(prefix="vllm-fork-") as scratch,
    ):
        if job.incoming:
            plan.start = stack.apply(repository, job.target, plan.current).commits
            incoming = Series(job.series, b"", job.incoming)
            old = stack.apply(repository, job.source, incoming, _incoming_base(plan, index))
        else:
            old = stack.apply(repository, job.source, plan.current)
        # Every clone must build the same variant, so what only this one remembers does not count.
        remembered = (Path(scratch) if trial and job.variant else fork.state) / "resolutions"
        rerere = RecordedResolutions(remembered, index, fork.patchset / kept.FOLDER)
        onto, is_addition = repository.tree_of(plan.start[-1]), bool(job.incoming)
        options = job.auto, job.verify, is_addition, job.parked, job.parks_stops
        carrier = VerifiedCarrier(
            Carrier(index, rerere, decisions, *options),
            TypeCheck(old, onto, job.target, overlay, is_addition, Path(scratch)),
            is_trial=trial,
        )
        plan.steps, in_overlay = carrier.carry()
        plan.waiting = [patch.name for patch in old.series.patches[len(plan.steps) :]]
        _explain_stops(plan, repository)
        if job.source != job.target:
            staying = [step for step in plan.steps if not step.outcome.drops]
            plan.classes = {step.patch.name: class_changes.of(repository, step) for step in staying}
        if trial or not plan.stopped_step:
            before = plan.start[-1] if job.incoming else old.tip
            after = plan.steps[-1].tree if plan.steps else plan.start[-1]
            trees = Modules(repository, before), Modules(repository, after)
            if fixed := _check_overlay_imports(plan, overlay, trees):
                in_overlay = carrier.check(plan.steps, fixed).overlay
            combined = checks.combine(Findings(plan.overlay_problems), in_overlay)
            plan.overlay_problems, plan.overlay_warnings = combined
            shifted = meaning.check_overlay(repository, before, after, overlay | fixed)
            plan.overlay_problems += shifted.problems
            plan.overlay_warnings += shifted.warnings
    return plan


def _incoming_base(plan: Plan, index: stack.Index) -> str | None:
    """The commit that the incoming patches apply to, unless it is their pin's."""
    job = plan.job
    if job.on_series:
        return plan.start[-1]
    parked = plan.current.find_parked(job.incoming[0].name) if job.command == "unpark" else None
    if not (parked and parked.base):
        return None
    try:
        tree = index.apply(job.source.commit, parked.base)
    except CommandFailed as failure:
        raise ForkError(
            f"The record of {parked.name} does not fit {job.source}:{failure.tail}", "Restore it."
        ) from None
    return git_merge.commit_on(index.repository, tree, job.source.commit)


def _explain_stops(plan: Plan, repository: Repository) -> None:
    attempts = (step.stopped or step for step in plan.steps)
    job, stopped = plan.job, [step for step in attempts if step.outcome.stops]
    other_side = "The series" if job.source == job.target else "Upstream"
    for position, step in enumerate(stopped):
        found = diagnosis.of(repository, step, stopped[:position], other_side)
        plan.diagnoses[step.patch.name] = found
        for conflict in step.conflicts:
            changes = upstream_changes.explain(repository, conflict, job.source, job.target)
            plan.upstream_side[step.patch.name, conflict.unmerged.path] = changes


def _check_overlay_imports(
    plan: Plan, files: dict[str, bytes], trees: tuple[Modules, Modules]
) -> dict[str, bytes]:
    """Note the overlay's broken imports in the plan. Return the files in which some were fixed."""
    rewritten = {}
    for path, text in files.items():
        problems = overlay_imports.check(path, text, plan.job.target, trees)
        if problems and plan.job.fix_imports:
            fixed = overlay_imports.fixed(text, problems)
            left = overlay_imports.check(path, fixed, plan.job.target, trees)
            if fixed != text:
                rewritten[path] = plan.overlay_changes[f"{config.OVERLAY}/{path}"] = fixed
                unfixed = {finding.where for finding in left}
                plan.overlay_fixes += [
                    finding for finding in problems if finding.where not in unfixed
                ]
                problems = left
        plan.overlay_problems += problems
    return rewritten
