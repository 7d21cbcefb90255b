"""Work out a whole job, without changing the fork."""

from dataclasses import dataclass, field

from vllm_fork import console
from vllm_fork.filetree import File, read_folder
from vllm_fork.git import Repository
from vllm_fork.patchset import config
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.series import Series
from vllm_fork.pysource.modules import Modules
from vllm_fork.rebase import overlay_imports, upstream_changes
from vllm_fork.rebase.carry import Carrier, Step
from vllm_fork.rebase.finding import Finding
from vllm_fork.rebase.job import RebaseJob
from vllm_fork.rebase.rerere import RecordedResolutions
from vllm_fork.rebase.upstream_changes import UpstreamChanges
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
    overlay_problems: list[Finding] = field(default_factory=list)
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
    with plan.repository.open_reader() as repository, stack.scratch_index(repository) as index:
        if job.incoming:
            plan.start = stack.apply(repository, job.target, plan.current).commits
            incoming = Series(job.series, b"", job.incoming)
            old = stack.apply(
                repository, job.source, incoming, plan.start[-1] if job.on_series else None
            )
        else:
            old = stack.apply(repository, job.source, plan.current)
        names = [patch.name for patch in old.series.patches]
        rerere = RecordedResolutions(fork.state / "resolutions", index)
        carrier = Carrier(index, rerere, job.decisions, job.auto, job.verify)
        title = f"Carrying {console.count(len(names), 'patch')} onto {job.target}"
        with console.progress(title, len(names) if len(names) > 20 else None) as advance:
            for step in carrier.carry(old, plan.start[-1]):
                plan.steps.append(step)
                advance(1)
                if step.outcome.stops and not trial:
                    plan.waiting = names[len(plan.steps) :]
                    break
        for step in plan.steps:
            for conflict in step.conflicts:
                changes = upstream_changes.explain(repository, conflict, job.source, job.target)
                plan.upstream_side[step.patch.name, conflict.unmerged.path] = changes
        if trial or not plan.stopped_step:
            before = plan.start[-1] if job.incoming else old.tip
            after = plan.steps[-1].tree if plan.steps else plan.start[-1]
            trees = Modules(repository, before), Modules(repository, after)
            _check_overlay(plan, read_folder(fork.patchset / config.OVERLAY), trees)
    return plan


def _check_overlay(plan: Plan, files: dict[str, File], trees: tuple[Modules, Modules]) -> None:
    for path, file in files.items():
        problems = overlay_imports.check(path, file.content, plan.job.target, trees)
        if problems and plan.job.fix_imports:
            fixed = overlay_imports.fixed(file.content, problems)
            left = overlay_imports.check(path, fixed, plan.job.target, trees)
            if fixed != file.content:
                plan.overlay_changes[f"{config.OVERLAY}/{path}"] = fixed
                unfixed = {finding.where for finding in left}
                plan.overlay_fixes += [
                    finding for finding in problems if finding.where not in unfixed
                ]
                problems = left
        plan.overlay_problems += problems
