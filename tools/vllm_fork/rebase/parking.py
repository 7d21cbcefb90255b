"""What parking and unparking do to a series' files when a job lands."""

from dataclasses import replace

from vllm_fork.git import Repository
from vllm_fork.patchset.parked import ParkedPatch
from vllm_fork.patchset.series import Series
from vllm_fork.rebase import auto_resolve, git_merge
from vllm_fork.rebase.carry import Outcome, Step
from vllm_fork.rebase.plan import Plan
from vllm_fork.series import stack
from vllm_fork.series.patch_files import Commit
from vllm_fork.series.stack import Index


def apply(finished: Plan) -> Series:
    """Return the series with the plan's patches parked or unparked, and their files as they are."""
    series = finished.current
    for step in finished.steps:
        if finished.job.command == "unpark":
            if step.outcome is not Outcome.PARKED:
                series = series.unpark(step.patch.name)
        elif step.outcome is Outcome.PARKED:
            series = series.park(_parked(finished, step))
    return series


def restore_order(
    repository: Repository, series: Series, commits: dict[str, Commit]
) -> dict[str, Commit]:
    """Move the last commit up to its line in the listing, if the series still ends in its tree."""
    order = [patch.name for patch in series.patches]
    *others, last = commits
    position = order.index(last)
    if position == len(others):
        return commits
    moved = {name: commits[name] for name in others[:position]}
    tree = commits[others[position]].parent_tree
    with repository.open_reader() as reader, stack.scratch_index(reader) as index:
        for name in order[position:]:
            picked = _cherry_pick(index, commits[name], tree)
            if picked is None:
                return commits
            moved[name], tree = picked, picked.tree
    return moved if tree == commits[last].tree else commits


def _parked(finished: Plan, step: Step) -> ParkedPatch:
    job = finished.job
    reason = job.parked.get(step.patch.name, job.stop_reason)
    trees = job.source.commit, step.original.base
    base = finished.repository.run("diff-tree", "-p", "-U1", "--binary", "--full-index", *trees)
    return ParkedPatch.of(step.patch, reason, job.source, base)


def _cherry_pick(index: Index, commit: Commit, onto: str) -> Commit | None:
    """None if it conflicts there, or would change nothing."""
    base = git_merge.commit_on(index.repository, commit.parent_tree, None)
    own = git_merge.commit_on(index.repository, commit.tree, base)
    merged = auto_resolve.resolve(index, base, onto, own, auto=True)
    if merged.conflicts or merged.tree == onto:
        return None
    return replace(commit, parent_tree=onto, tree=merged.tree)
